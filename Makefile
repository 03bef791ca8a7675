PYTHON ?= python3
# The release that the tests run on. Override it to pick another build: make demo TORCH=torch
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test

demo: .venv/installed
	$(BIN)/circuits demo

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
