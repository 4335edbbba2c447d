PYTHON ?= python3
BIN := .venv/bin

# A rented machine may have all packages in its own Python, and no way to fetch any.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
GPU_SECONDS ?= 450
ON_CARD := PYTHONPATH=src:$$PYTHONPATH PYTHONUNBUFFERED=1

.PHONY: demo test test-lowest test-all test-gpu lint bench bench-gpu

demo: .venv/.installed-core
	$(BIN)/benday demo

test: lint
	$(BIN)/pytest -n auto -m "not slow"

# The quick tests again, with each dependency at the lowest version that pyproject.toml allows.
test-lowest: .venv-lowest/.installed
	.venv-lowest/bin/pytest -n auto -m "not slow"

# Adds to `make test` the checks that are slow, download, or need the system packages that .ci/run installs.
# SAMPLE=5 runs only every fifth case of the long sweeps over ops, architectures and random graphs.
test-all: test
	$(BIN)/mypy --platform win32
	$(BIN)/mypy --platform darwin
	$(BIN)/pytest -n auto --dist worksteal -m slow --sample $(or $(SAMPLE),1)

# The CUDA tests on a real card. They go on past failures, and an interrupt at the limit still leaves a report.
test-gpu:
	mkdir -p build
	$(ON_CARD) BENDAY_TEST_CARD=1 timeout --signal=INT --kill-after=20 $(GPU_SECONDS) $(GPU_PYTHON) -m pytest -n auto \
		-rfE --tb=short $(or $(ONLY),tests/backends/test_cuda_*.py) > build/test-gpu.txt 2>&1; \
		status=$$?; tail -n 40 build/test-gpu.txt; exit $$status

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-benchmark
	$(BIN)/python benchmarks/training.py --bfloat16 --chart build/performance.svg
	$(BIN)/python benchmarks/start.py --lengths
	$(BIN)/python benchmarks/core.py
	$(BIN)/python benchmarks/cores.py
	$(BIN)/python benchmarks/exports.py

bench-gpu:
	$(ON_CARD) $(GPU_PYTHON) benchmarks/gpu.py --seconds $(GPU_SECONDS) --report build/bench-gpu.txt $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".$(if $(filter core,$*),,[$*])"
	touch $@

.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	grep -oE '[a-z0-9-]+>=[0-9.]+' pyproject.toml | tr '>' '=' > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/constraints.txt --editable ".[all,cuda]" \
		hypothesis nvidia-cuda-cccl onnxruntime pytest pytest-xdist
	touch $@
