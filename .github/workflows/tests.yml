name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  portable:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install . hypothesis onnxruntime pytest pytest-xdist
      - run: benday demo
      - run: python -m pytest -n auto -m "not slow" @tests/portable.txt

  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - uses: mamba-org/setup-micromamba@v2 # with which .ci/run installs llama.cpp
      - run: bash .ci/run
