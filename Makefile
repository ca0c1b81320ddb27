PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: quickstart test test-fast lint docs install install-dev

quickstart: install
	$(BIN)/raytrainer train

# The GPU tests run alone since they may simulate a GPU, and those on Ray since they need every core.
test: install-dev
	$(BIN)/pytest -m 'not ray' --numprocesses 2 --dist loadfile
	$(BIN)/pytest tests/gpu --numprocesses 2
	$(BIN)/pytest -m ray

test-fast: install-dev
	$(BIN)/pytest -m 'not ray and not slow' --numprocesses 2 --dist loadfile

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/keys.py

install: .venv/.installed
install-dev: .venv/.installed-dev

$(BIN)/python:
	$(PYTHON) -m venv .venv

# torch comes first and by its exact version, so that no other package chooses a build of it.
.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) $(shell grep '^torch==' constraints.txt)
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(INSTALL) --editable '.[dev]'
	touch $@
