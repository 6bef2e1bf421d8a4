# Every target makes .venv first if it has to. Pass flags as in: make train ARGS="--env-id T1Stand-v0"
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: train test lint opensim

train: .venv/core.done
	$(BIN)/python algos/ppo_continuous.py --num-envs 20 $(ARGS)

test: .venv/dev.done
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

opensim: .venv/core.done
	$(INSTALL) --editable ".[opensim]"

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core.done: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/dev.done: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/core.done
