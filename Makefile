# Each target sets up what it needs in .venv. Only Python 3.11 or later is assumed.
PYTHON ?= python3
AGENT_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/spend-watchdog/agents
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check

.PHONY: demo test test-real lint lock

demo: .venv/.product
	@$(BIN)/spend-watchdog demo

# The tests start the program hundreds of times, so it is compiled first.
test: .venv/.tools
	@$(BIN)/python -m compileall -q watchdog
	$(BIN)/python -m pytest -n 3 --ignore tests/real $(ARGS)

# Real agents, in private namespaces: see docs/agents.md. The first run installs them, which has its own time limit.
test-real: .venv/.tools
	@$(BIN)/python -m compileall -q watchdog
	AGENT_CACHE="$(AGENT_CACHE)" $(BIN)/python -m pytest tests/real -ra --timeout 300 -o timeout_func_only=true $(ARGS)

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lock: .venv/.product
	$(PIP) install uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --group dev --output-file requirements.lock

.venv/.product: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(PIP) install --constraint requirements.lock --editable .
	@touch $@

.venv/.tools: .venv/.product
	$(PIP) install --requirement requirements.lock
	@touch $@
