PYTHON ?= python3
# The release that the tests are run against. Users may have any that pyproject.toml allows.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: setup demo test lint generate bench clean

setup: .venv/.ready

.venv/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/graftd demo

test: setup
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: setup
	$(BIN)/python protocol/generate.py

bench: setup
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .mypy_cache .ruff_cache .pytest_cache .import_linter_cache build dist
