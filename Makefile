PYTHON ?= python3
BIN := .venv/bin
PYTEST_FLAGS := -n auto --dist worksteal
# Python compiles the modules that are used, which is quicker than having pip compile them all.
PIP_INSTALL := pip install --quiet --no-compile
# The tests start many processes. Each would compile every module again, and start threads for a BLAS that it hardly uses.
unexport PYTHONDONTWRITEBYTECODE
test-quick test-lowest test-slow: export OPENBLAS_NUM_THREADS = 1

# A rented machine may have all packages in its own Python, and no way to fetch any.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
GPU_SECONDS ?= 450
# `make gpu-wheels` fetches what an image with PyTorch for CUDA 13 usually lacks, without dependencies, for this Python.
GPU_PYTHON_VERSION ?= 3.12
GPU_WHEELS ?= chardet gguf loky 'onnx>=1.24' platformdirs tensorboardx 'nvidia-cuda-crt==13.0.*' 'nvidia-cuda-cccl==13.0.*'
ON_CARD := PYTHONPATH=src:build/gpu-packages:$$PYTHONPATH PYTHONUNBUFFERED=1
# The most telling come first. Those of the doubles need no card.
GPU_TESTS := $(foreach name,first_run waste kernels running models,tests/backends/test_cuda_$(name).py)

.PHONY: demo docs docs-serve test test-quick test-lowest test-slow test-all test-gpu lint lint-platforms bench bench-gpu
.PHONY: gpu-wheels gpu-packages

demo: .venv/.installed-core
	$(BIN)/benday demo

docs: .venv/.installed-docs
	$(BIN)/python docs/tools/generate.py --check
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

docs-serve: .venv/.installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs serve

test: .venv/.installed-test-quick
	$(MAKE) --jobs=2 --no-print-directory lint test-quick

test-quick: .venv/.installed-test-quick
	$(BIN)/pytest $(PYTEST_FLAGS) -m "not slow"

# The quick tests again, with each dependency at the lowest version that pyproject.toml allows.
# tests/lowest.txt leaves out those that test only the planner, the generated code and the build cache.
test-lowest: .venv-lowest/.installed
	.venv-lowest/bin/pytest $(PYTEST_FLAGS) -m "not slow" @tests/lowest.txt

# The tests that are slow, download, or need the system packages that .ci/run installs.
# SAMPLE=10 runs only every tenth case of the long sweeps over ops, architectures and random graphs.
test-slow: .venv/.installed-test
	$(BIN)/pytest $(PYTEST_FLAGS) -m slow --sample $(or $(SAMPLE),1) --durations 20

test-all: test lint-platforms test-slow

# The CUDA tests on a real card. They go on past failures, and an interrupt at the limit still leaves a report.
test-gpu: gpu-packages
	$(ON_CARD) BENDAY_TEST_CARD=1 timeout --signal=INT --kill-after=20 $(GPU_SECONDS) $(GPU_PYTHON) -m pytest -n auto \
		-rfE --tb=short --maxschedchunk=1 $(or $(ONLY),$(GPU_TESTS)) > build/test-gpu.txt 2>&1; \
		status=$$?; tail -n 40 build/test-gpu.txt; exit $$status

lint: .venv/.installed-test-quick
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-platforms: .venv/.installed-test-quick
	$(BIN)/mypy --platform win32
	$(BIN)/mypy --platform darwin

bench: .venv/.installed-benchmark
	$(BIN)/python benchmarks/training.py --bfloat16 --chart build/performance.svg
	$(BIN)/python benchmarks/training.py --bfloat16 --avx2 --no-compile
	$(BIN)/python benchmarks/gradient_error.py
	$(BIN)/python benchmarks/shared_prefix.py
	$(BIN)/python benchmarks/generation.py --parts speed
	$(BIN)/python benchmarks/quantized.py --parts qwen3-0.6b
	$(BIN)/python benchmarks/start.py --lengths
	$(BIN)/python benchmarks/core.py
	$(BIN)/python benchmarks/cores.py
	$(BIN)/python benchmarks/exports.py

bench-gpu: gpu-packages
	$(ON_CARD) $(GPU_PYTHON) benchmarks/gpu.py --seconds $(GPU_SECONDS) --report build/bench-gpu.txt $(ONLY)

gpu-wheels:
	rm -rf .gpu-wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version $(GPU_PYTHON_VERSION) \
		$(foreach tag,_2_28 _2_27 _2_17 2014 2010 1,--platform manylinux$(tag)_x86_64) -d .gpu-wheels $(GPU_WHEELS)

gpu-packages:
	mkdir -p build
	$(if $(wildcard .gpu-wheels/*.whl),$(GPU_PYTHON) -m $(PIP_INSTALL) --no-index --no-deps --upgrade \
		--target build/gpu-packages .gpu-wheels/*.whl)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/$(PIP_INSTALL) --editable ".$(if $(filter core,$*),,[$*])"
	touch $@

.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	grep -oE '[a-z0-9-]+>=[0-9.]+' pyproject.toml | tr '>' '=' > .venv-lowest/constraints.txt
	.venv-lowest/bin/$(PIP_INSTALL) --constraint .venv-lowest/constraints.txt --editable ".[all,cuda]" \
		hypothesis nvidia-cuda-cccl onnxruntime openpyxl pandas pytest pytest-xdist
	touch $@
