# Runs your `ranks` tests on emulated ranks and on MPI. Copy it to .github/workflows/test.yml.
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
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      # Commit fakehccl's wheel to vendor/. Add here what your own code needs, as `pip install .`.
      - name: Install
        run: pip install "./vendor/fakehccl-0.1.0-py3-none-any.whl[mpich]"

      - name: Test on emulated ranks, under several schedules
        run: pytest --schedules=5

      - name: Test on MPI
        run: mpiexec -n 4 pytest --with-mpi -m ranks
