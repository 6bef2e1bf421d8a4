# Every target makes .venv first if it has to. Pass flags as in: make train ARGS="--env-id T1Stand-v0"
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: train test lint opensim

train: .venv/core.done
	$(BIN)/python algos/ppo_continuous.py --num-envs 20 $(ARGS)

test: .venv/dev.done
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# osim-rl goes beside the environment's packages, not among them: it has a top-level `envs` that would hide ours.
opensim: .venv/core.done
	$(INSTALL) --editable ".[opensim]"
	$(INSTALL) --no-deps --upgrade --target .venv/share/osim-rl osim-rl==3.0.11

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core.done: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/dev.done: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/core.done
