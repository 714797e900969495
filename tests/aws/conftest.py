import time

import pytest

from spend_watchdog.core.units import iso
from tests.support.aws import aws
from tests.support.templates import UNLISTED, granted

__all__ = ["aws"]

TEAM = 'alerts:\n  team: {type: slack, webhook_url: "http://127.0.0.1:1/scripted"}\n'


@pytest.fixture(autouse=True)
def within_the_role(aws):
    """Every call of every test here must be one that deploy/aws/role.yaml allows."""
    yield
    assert {call.action for call in aws.calls} - granted() - UNLISTED <= {"iam:CreatePolicy"}  # See test_templates.


@pytest.fixture
def watch(world):
    """Start the engine with real AWS parts. moto dates things by the real clock, so that is the default."""

    def start(rules, sources, targets=None, at=None, real_sources=True):
        parts = "timezone: UTC\n" + TEAM
        for section, entries in (("sources", sources), ("targets", targets or {})):
            parts += f"{section}:\n" + "".join(f"  {name}: {{{entry}}}\n" for name, entry in entries.items())
        real = [*(sources if real_sources else ()), *(targets or ())]
        world.configure(rules, parts, real=real, at=at or iso(time.time() + 1))
        return world

    return start


@pytest.fixture
def trip(watch):
    """Trip a rule that stops these targets."""

    def start(**targets):
        rule = f"burst: {{sources: api, spend: $1, within: 1h, stop: [{', '.join(targets)}]}}"
        world = watch(rule, {"api": "type: openai, admin_key: scripted, every: 1s"}, targets, real_sources=False)
        world.spend(5)
        world.run(1)
        return world

    return start


@pytest.fixture
def impatient(monkeypatch):
    """Give up on a hung peer in a second or two."""
    monkeypatch.setattr("spend_watchdog.clients.aws.fanout.GRACE", 0.3)
    monkeypatch.setattr("spend_watchdog.clients.aws.regions.GRACE", 0.3)
    monkeypatch.setattr("spend_watchdog.clients.aws.fanout.SHORT_WAIT", 1)
