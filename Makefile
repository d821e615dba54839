PYTHON ?= python3
BIN := .venv/bin
SOURCES := $(shell find sdk core ledger destinations activities workflows worker testing agents \
	operations service contrast cli -type f ! -name '*.pyc' | sort)
INSTALL := PYTHONWARNINGS=ignore $(BIN)/pip install --quiet --constraint constraints.txt
# The editable install links each file, so it is redone whenever the list of files changes.
LINKED := .venv/.linked-$(firstword $(shell echo $(SOURCES) | cksum))
LINK := --no-build-isolation --config-settings editable_mode=strict --editable
# Other packages' pytest plugins take seconds to load.
SUITE := $(BIN)/pytest --disable-plugin-autoload -p asyncio -p timeout -p xdist --dist worksteal
FRAMEWORKS := .venv-frameworks
INSTALL_APART := PYTHONWARNINGS=ignore $(FRAMEWORKS)/bin/pip install --quiet \
	--constraint tests/frameworks/constraints.txt

.PHONY: demo quick test test-slow test-recipes test-frameworks test-install test-containers \
	simulate soak transfers scan lint install dev

demo: install
	$(BIN)/onceward demo

test: dev
	$(SUITE) --numprocesses 4 -m "not slow"

test-slow: dev
	$(SUITE) --numprocesses 3 -m slow

# What needs no server, and kills no process. `test-install` runs the same list.
quick: dev
	tr '\n' '\0' < tests/quick.txt | xargs -0 $(BIN)/pytest

simulate: dev
	$(BIN)/python -m tests.simulator

soak: dev
	$(BIN)/python -m tests.soak

transfers: dev
	$(BIN)/python -m tests.transfers

scan: dev
	$(BIN)/python -m tests.scan

# The first run installs the servers, which counts against the timeout.
test-recipes: dev
	$(BIN)/pytest --timeout 900 tests/recipes/real

test-frameworks: dev $(FRAMEWORKS)/.ready
	$(BIN)/pytest tests/frameworks

# Fresh venvs: the base and each extra as a user installs them, and the oldest versions allowed.
test-install: dev
	$(BIN)/pytest --timeout 900 tests/install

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
	$(INSTALL) $(LINK) '.[all]'
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) $(LINK) '.[dev]'
	touch $@

# Apart from .venv, since the OpenAI Agents SDK needs an older websockets than constraints.txt has.
$(FRAMEWORKS)/.ready: tests/frameworks/requirements.txt tests/frameworks/constraints.txt $(LINKED)
	$(PYTHON) -m venv $(FRAMEWORKS)
	$(INSTALL_APART) --upgrade pip setuptools
	$(INSTALL_APART) --requirement tests/frameworks/requirements.txt $(LINK) '.[all]'
	touch $@

$(LINKED): .venv/.base
	rm -f .venv/.linked-*
	$(INSTALL) --no-deps $(LINK) .
	touch $@
