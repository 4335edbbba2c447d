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
        system: [ubuntu-latest, ubuntu-24.04-arm, windows-latest, macos-latest]
        python: ["3.11", "3.12", "3.13", "3.14"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install . hypothesis onnxruntime pytest pytest-xdist
      - run: benday doctor
      - run: benday demo
      - run: python -m pytest -n auto -m "not slow" @tests/portable.txt

  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v6
      - run: git config --global --add safe.directory '*'
      - uses: mamba-org/setup-micromamba@v3 # with which .ci/run installs llama.cpp
      - run: bash .ci/run
