PYTHON ?= python3
BIN := .venv/bin
IS_SUPPORTED := import sys; sys.exit(sys.version_info < (3, 11))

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

# An existing .venv is kept, unless it cannot run the package or its first install failed.
.venv/package: pyproject.toml constraints.txt
	@if [ -e .venv/unfinished ] || ! $(BIN)/python -c "import pip; $(IS_SUPPORTED)" 2>/dev/null; then \
		$(PYTHON) -c "$(IS_SUPPORTED)" || \
			{ echo "$(PYTHON) is not Python 3.11 or later. Name one, as in: make PYTHON=python3.12" >&2; exit 1; }; \
		$(PYTHON) -m venv --clear .venv && touch .venv/unfinished; \
	fi
	$(BIN)/python -m pip install -c constraints.txt -e .
	rm -f .venv/unfinished
	touch $@

.venv/installed: .venv/package
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@
