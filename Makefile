PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test check cells dist

demo: .venv/installed
	$(BIN)/tierfed demo

# One thread a process: the tests run side by side, one more than there are cores, since many wait.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $$(($$(getconf _NPROCESSORS_ONLN) + 1)) --maxprocesses 8 --dist worksteal $(ARGS)

# Every cell of the manual's table as real processes, of which `test` runs a few.
cells: .venv/installed-dev
	TIERFED_EVERY_CELL=1 $(MAKE) test ARGS=tests/product/test_every_cell.py

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each wheel is built from its source archive, which shows that the archive is whole.
dist: | $(BIN)/python
	$(PIP) build
	rm -rf dist
	$(BIN)/python -m build --outdir dist .
	$(BIN)/python -m build --outdir dist lite

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable ".[dev]"
	touch $@
