PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
JOBS ?= 2
# The tests start hundreds of processes, and each would otherwise compile all the modules that it imports.
unexport PYTHONDONTWRITEBYTECODE
# The oracle of the tests. It runs on CPUs without its NCCL dependency, so it is not in the dev extra.
XGBOOST := xgboost==3.5.1

.PHONY: demo test lint unit slow bounds dist

demo: $(VENV)/.installed
	$(BIN)/ooc-boost demo

test: lint unit

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

unit: $(VENV)/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -q -n $(JOBS) --dist loadfile

slow: bounds
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -q -n $(JOBS) --dist loadfile -m slow

# Kernels check every index in this run, and are compiled again for it.
bounds: $(VENV)/.installed-dev
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -q -n $(JOBS) --dist loadfile \
		tests/trees/test_hist_reference.py tests/trees/test_approx.py tests/trees/test_exact.py \
		tests/model/test_predictor.py

dist: $(VENV)/.installed-dev
	$(BIN)/python -m build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml Makefile | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --no-deps $(XGBOOST)
	touch $@ $(VENV)/.installed
