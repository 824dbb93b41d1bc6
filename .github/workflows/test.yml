name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.14", torch: torch==2.16.0, flytekit: flytekit, targets: azurite lint test }
          - { python: "3.15", torch: torch==2.16.0, flytekit: "", targets: test }
          # The oldest versions that the plugin takes.
          - { python: "3.12", torch: torch==2.8.0, flytekit: flytekit==1.16.22, targets: test-core }
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.targets }} PYTHON=python3 TORCH=${{ matrix.torch }} FLYTEKIT=${{ matrix.flytekit }}
