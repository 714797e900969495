# Each target sets up what it needs in .venv. Only Python 3.11 or later is assumed.
PYTHON ?= python3
AGENT_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/spend-watchdog/agents
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
# Where they can, the tests run in a private PID namespace: they see no other process, and none of theirs outlives them.
# The shell stays as process 1, to reap orphans. Those that download nothing have a private network too.
UNSHARE := unshare --pid --fork --mount-proc --kill-child
OFFLINE := $(UNSHARE) --net bash -c 'ip link set lo up && "$$@"; exit $$?' -
ONLINE := $(UNSHARE) bash -c 'timeout --foreground --verbose 1h "$$@"; exit $$?' -
if_possible = $(if $(shell $(1) echo yes 2>/dev/null),$(1))

.PHONY: demo test test-real test-uvx lint lock

demo: .venv/.product
	@$(BIN)/spend-watchdog demo

# The tests start the program hundreds of times, so it is compiled first.
test: .venv/.tools
	@$(BIN)/python -m compileall -q watchdog
	$(call if_possible,$(OFFLINE)) \
		$(BIN)/python -m pytest -n 4 --dist worksteal -m "not slow" --ignore tests/real --ignore tests/test_uvx.py $(ARGS)

# The slow tests, and real agents in private namespaces: see docs/agents.md.
# The limit for each test leaves out its fixtures, which install those agents. ONLINE limits the whole run.
test-real: .venv/.tools
	@$(BIN)/python -m compileall -q watchdog
	AGENT_CACHE="$(AGENT_CACHE)" $(call if_possible,$(ONLINE)) \
		$(BIN)/python -m pytest -m slow -ra --timeout 300 -o timeout_func_only=true $(ARGS)

test-uvx: .venv/.tools
	$(BIN)/python -m pytest tests/test_uvx.py $(ARGS)

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs only uv, so it works while the lock is out of date. It keeps the pinned versions: ARGS=--upgrade moves them.
lock: .venv/pyvenv.cfg
	$(PIP) install uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate \
		pyproject.toml --group dev --output-file requirements.lock $(ARGS)

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# The product alone, at the locked versions. The hashes are left out, because with them pip refuses to install a folder.
.venv/.product: pyproject.toml requirements.lock | .venv/pyvenv.cfg
	sed -e '/--hash=/d' -e 's/ \\$$//' requirements.lock > .venv/constraints.txt
	$(PIP) install --constraint .venv/constraints.txt --editable .
	@touch $@

# Everything in the lock, checked against its hashes. Without --no-deps, an older pip looks past the lock for an extra.
.venv/.tools: pyproject.toml requirements.lock | .venv/pyvenv.cfg
	$(PIP) install --no-deps --requirement requirements.lock
	$(PIP) install --no-deps --editable .
	@touch $@ .venv/.product
