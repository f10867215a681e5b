PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-slow lint check-install

train: .venv/package
	$(BIN)/python train.py $(ARGS)

test: .venv/installed
	$(BIN)/python -m pytest

test-slow: .venv/installed
	$(BIN)/python -m pytest -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

check-install:
	PYTHON=$(PYTHON) tests/check_install.sh

.venv/package: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

.venv/installed: .venv/package
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@
