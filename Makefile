PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: run test lint faults benchmarks install

run: $(READY)
	$(BIN)/python -m mmpo_jax.train --config=configs/hotpot.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: $(READY)
	$(BIN)/python -m tests.faults

benchmarks: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

install: $(READY)

$(READY): pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
