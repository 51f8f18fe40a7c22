name: Wide tests

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  emulator:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    env:
      # These runners have no GPU, and too little disk for PyTorch's CUDA build.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
          cache: pip
      - name: One share of every test, with the wide matrices and the mutants
        run: scripts/test -q --all --shard ${{ matrix.shard }}/${{ strategy.job-total }}

  servers-pins:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      PIP_CONSTRAINT: .ci/servers-pins.txt
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
          cache: pip
      - name: The default tests, with the versions that vLLM and SGLang pin
        run: scripts/test -q
