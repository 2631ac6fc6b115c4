PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS ?= --constraint constraints.txt
NEWEST_PYTHON ?= python3.12
READY := $(VENV)/.installed

.PHONY: run test slow newest lint faults benchmarks pods install

run: $(READY)
	$(BIN)/python -m mmpo_jax.train --config=configs/hotpot.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not slow" $(ARGS)

slow: $(READY)
	$(BIN)/python -m pytest -q -m slow $(ARGS)

# No pins, so this meets the JAX that a new user gets.
newest:
	$(MAKE) test PYTHON=$(NEWEST_PYTHON) VENV=.venv-newest CONSTRAINTS=--upgrade

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: $(READY)
	$(BIN)/python -m tests.faults

benchmarks: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# The TPU compiler is large, so it gets a folder of its own.
pods: $(READY)
	test -d $(VENV)/tpu || $(BIN)/python -m pip install --quiet --target $(VENV)/tpu --no-deps \
		"$$($(BIN)/python -c 'from importlib.metadata import requires as r; print(next(n for n in r("jax") if "libtpu" in n).split(";")[0])')"
	PYTHONPATH=$(VENV)/tpu JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=8 $(BIN)/python -m benchmarks.pods

install: $(READY)

$(READY): pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile $(CONSTRAINTS) --editable ".[dev]"
	touch $@
