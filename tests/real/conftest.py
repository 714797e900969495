"""Gives each test a sandbox with the product, an agent and the stand-in provider, and prints what was measured."""

import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.real.agents import AGENTS, PROGRAMS
from tests.real.provider.model import Model
from tests.real.provider.server import Provider
from tests.real.sandbox import Sandbox, why_unavailable
from tests.real.servers import downloads


@pytest.fixture(scope="session")
def cache():
    if not (folder := os.environ.get("AGENT_CACHE")):
        pytest.skip("downloads real agents, so it runs only under `make test-real`")
    if reason := why_unavailable():
        pytest.skip(reason)
    return Path(folder).expanduser().absolute()


@pytest.fixture(scope="session")
def installed(cache):
    """The PATH folders of each program. Made once, before any test's home folder hides the user's npm settings."""
    return {agent.program: agent.package.install(cache, agent.program) for agent in PROGRAMS}


@pytest.fixture(scope="session")
def compose(cache):
    """Docker Compose. Fetched before any test's environment hides the user's proxy."""
    return downloads.kubernetes(cache) / "bin/docker-compose"


@pytest.fixture
def sandbox(cache, tmp_path):
    with closing(Sandbox(tmp_path)) as made:
        made.add_to_path(Path(sys.executable).parent)
        yield made


@pytest.fixture
def provider(sandbox):
    with closing(Provider(sandbox, Model())) as made:
        yield made
    assert not made.faults


@pytest.fixture(params=AGENTS, ids=lambda agent: agent.title)
def agent(request, installed, sandbox, provider):
    """An agent that is set up in the sandbox. To choose which, parametrize it with `indirect=True`."""
    recipe = request.param
    sandbox.add_to_path(*installed[recipe.program])
    sandbox.env |= recipe.env
    sandbox.write(recipe.files)
    provider.model.subagent_mark = recipe.subagent_mark
    return recipe


@pytest.fixture
def record(agent, record_property):
    """Puts figures in the agent's row of the table, by column."""
    return lambda columns: record_property(agent.title, {"Version": agent.package.version} | columns)


def pytest_terminal_summary(terminalreporter):
    """Prints the tables of docs/agents.md and docs/exec.md: one for each file of tests."""
    tables = {}
    for report in [*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")]:
        for title, columns in report.user_properties:
            tables.setdefault(report.fspath, {}).setdefault(title, {"Agent": title}).update(columns)
    for file, rows in tables.items():
        headings = list(dict.fromkeys(heading for row in rows.values() for heading in row))
        terminalreporter.section(file)
        terminalreporter.line(f"| {' | '.join(headings)} |")
        terminalreporter.line("|---" * len(headings) + "|")
        for row in rows.values():
            terminalreporter.line(f"| {' | '.join(row.get(heading, '') for heading in headings)} |")
