name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 5 * * 1" # the latest versions change without a commit

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    name: ${{ matrix.versions }} versions
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - versions: oldest
            python: "3.10"
            pins: torch==2.6.0 lightning==2.5.0.post0 pytorch-lightning==2.5.0.post0 torchmetrics==1.6.0
          - versions: latest
            python: "3.13"
            pins: torch
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run
        env:
          PINS: ${{ matrix.pins }}
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
