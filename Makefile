PYTHON ?= python3
BIN := .venv/bin
SOURCES := $(shell find sdk core ledger destinations activities workflows service contrast cli \
	-type f ! -name '*.pyc' | sort)
INSTALL := PYTHONWARNINGS=ignore $(BIN)/pip install --quiet --constraint constraints.txt
# The editable install links each file, so it is redone whenever the list of files changes.
LINKED := .venv/.linked-$(firstword $(shell echo $(SOURCES) | cksum))
LINK := --no-build-isolation --config-settings editable_mode=strict --editable

.PHONY: demo test test-containers simulate soak lint install dev

demo: install
	$(BIN)/onceward demo

test: dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal

simulate: dev
	$(BIN)/python -m tests.simulator

soak: dev
	$(BIN)/python -m tests.soak

test-containers: dev
	$(BIN)/pytest -ra tests/containers

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(LINKED)

dev: .venv/.dev $(LINKED)

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --upgrade pip setuptools
	$(INSTALL) $(LINK) .
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) $(LINK) '.[dev]'
	touch $@

$(LINKED): .venv/.base
	rm -f .venv/.linked-*
	$(INSTALL) --no-deps $(LINK) .
	touch $@
