PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The outer pip also installs pip itself, in a fifth of the time that venv takes.
INSTALL = $(PYTHON) -m pip --python $(BIN)/python install --quiet pip

.PHONY: demo test test-all test-long lint docs benchmark

demo: $(VENV)/.installed
	$(BIN)/trialwise demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --dist worksteal -m "not slow and not long"

test-all: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --dist worksteal -m "not long"

test-long: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --dist worksteal -m long

docs: $(VENV)/.installed-dev
	$(BIN)/zensical build --strict --clean

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.installed-benchmark
	$(BIN)/python benchmarks/run.py $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv --without-pip $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) --no-compile --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@
