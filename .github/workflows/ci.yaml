name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: make test

  long:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: make test-long

  kernels:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: make test-kernels KERNEL_FLAGS='--kernel 5.10 --select short'
      - run: make test-kernels KERNEL_FLAGS='--kernel 6.12 tests/kernels/test_fast_path.py'

  packaging:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      # It fetches actionlint, and helm if the runner has none.
      - uses: mamba-org/setup-micromamba@v2
      - run: make test-packaging

  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: helm/kind-action@v1
        with:
          install_only: true
      - run: python3 -m hack.kind.scenarios
