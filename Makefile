# Every target makes .venv first if it has to. Pass flags as in: make train ARGS="--env-id T1Stand-v0"
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# On Python 3.14, setup.cfg leaves the robots' package out, as the MuJoCo that it pins has no wheel there.
ROBOTS := $(INSTALL) --no-deps rcsssmj

.PHONY: train test lint links opensim

train: .venv/core.done
	$(BIN)/python algos/ppo_continuous.py --num-envs 20 $(ARGS)

# The tests start hundreds of processes, which should not each compile the source.
test: .venv/dev.done
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: .venv/dev.done links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The installed layout as an ignored tree of links, for mypy and editors.
links:
	rm -rf .links && mkdir -p .links/ppomux
	ln -s $(addprefix ../../,$(wildcard api/*) algos envs net) .links/ppomux

opensim: .venv/core.done
	$(INSTALL) --editable ".[opensim]"

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core.done: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	$(ROBOTS)
	touch $@

.venv/dev.done: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	$(ROBOTS)
	touch $@ .venv/core.done
