PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint bench

demo: .venv/.installed-core
	$(BIN)/benday demo

test: lint
	$(BIN)/pytest -n auto -m "not slow"

# Adds to `make test` the checks that are slow, download, or need the system packages that .ci/run installs.
test-all: test
	$(BIN)/pytest -n auto -m slow

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-benchmark
	$(BIN)/python benchmarks/training.py --chart build/performance.svg
	$(BIN)/python benchmarks/start.py --lengths
	$(BIN)/python benchmarks/core.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".$(if $(filter core,$*),,[$*])"
	touch $@
