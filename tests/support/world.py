"""The real engine and real SQLite on a clock that the test moves, with scripted sources, targets and alerts."""

import sqlite3
import textwrap
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from itertools import count
from typing import Any

from pydantic import TypeAdapter

from spend_watchdog.config.load import load
from spend_watchdog.config.settings import AlertSettings, SourceSettings, TargetSettings
from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.errors import Failure, Refusal
from spend_watchdog.core.inbox import Command, ResumeRequest
from spend_watchdog.core.ports import Channel, Found, Outcome, Reading, Resource, Source, Target
from spend_watchdog.core.state import RuleMemory, State
from spend_watchdog.core.units import micros
from spend_watchdog.daemon.snapshot import snapshot
from spend_watchdog.engine.engine import Engine
from spend_watchdog.simulate.virtual_time import VirtualRuntime
from spend_watchdog.store import database, folder
from spend_watchdog.store.store import Store

PARTS = """\
timezone: UTC
sources:
  api: {type: openai, admin_key: scripted, every: 10s, lag: 15m}
targets:
  workers: {type: process, name: scripted}
alerts:
  team: {type: slack, webhook_url: "http://127.0.0.1:1/scripted"}
"""


STATE = TypeAdapter(State)


def _stored(state):
    """Less the empty memory that asking about a rule leaves."""
    return replace(state, marks={rule: memory for rule, memory in state.marks.items() if memory != RuleMemory()})


def moment(text):
    """`12:00` on the first day, or a whole ISO time."""
    return datetime.fromisoformat(text if "T" in text else f"2026-03-10T{text}Z").timestamp()


def as_format_one(state_dir):
    """Take out of the database what the first format did not have."""
    with closing(sqlite3.connect(state_dir / database.FILE)) as db:
        triggers = db.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'").fetchall()
        db.executescript("".join(f"DROP TRIGGER {name};" for (name,) in triggers))
        db.executescript("""DROP TABLE sums; DROP TABLE unsummed; DROP INDEX long_charges; DROP INDEX estimates;
                            ALTER TABLE charges DROP COLUMN usage; PRAGMA user_version = 1""")


class ScriptedSource(Source):
    """Reports all that it has at every poll, as a provider does."""

    def __init__(self):
        self.charges = {}
        self.failure = None
        self.running = None
        self.polls = []
        self.extra = {}  # More fields of each reading.

    def read(self, poll):
        self.polls.append(poll.now)
        if self.failure:
            raise self.failure
        return Reading(list(self.charges.values()), running=self.running, **self.extra)


class ScriptedTarget(Target):
    """Switches that can be turned off and on again."""

    nouns = ("worker", "workers")
    narrows_by = "key"

    def __init__(self):
        self.up = {"w1": True}
        self.stuck = set()
        self.undo_failure = None

    def find(self, sweep):
        return Found([Resource(name, name, up) for name, up in self.up.items() if sweep.only in (None, name)])

    def stop(self, resources, sweep):
        willing = [resource for resource in resources if resource.id not in self.stuck]
        sweep.hold([(resource, {}) for resource in willing])
        self.up.update((resource.id, False) for resource in willing)
        return Outcome([t.id for t in willing], [f"{t.id}: refuses" for t in resources if t.id in self.stuck])

    def undo(self, hold):
        if self.undo_failure:
            raise Failure(self.undo_failure)
        self.up[hold.id] = True


class ScriptedChannel(Channel):
    def __init__(self):
        self.alerts = []
        self.failure = None
        self.attempts = 0

    def send(self, alert, recipient):
        self.attempts += 1
        if self.failure:
            raise self.failure
        self.alerts.append(alert)

    def texts(self, level=None):
        return ["\n".join(alert.lines()) for alert in self.alerts if level in (None, alert.level)]


def _scripted(base):
    class Scripted(base):
        part: Any

        def build(self, config):
            return self.part

    return Scripted


SCRIPTED = {
    "sources": (_scripted(SourceSettings), ScriptedSource),
    "targets": (_scripted(TargetSettings), ScriptedTarget),
    "alerts": (_scripted(AlertSettings), ScriptedChannel),
}


class WithoutHistory(SCRIPTED["sources"][0]):
    has_history = False


class World:
    def __init__(self, path):
        self.folder = path
        self.runtime = VirtualRuntime(moment("12:00"))
        self.parts = {}
        self.engine = None
        self.latency = {}  # By job, as in "source api": how long its answer takes.
        self._ids = count()

    def __getattr__(self, name):
        """A scripted part by its name in the config: `world.api`, `world.workers`, `world.team`."""
        return self.parts[name] if name in self.parts else object.__getattribute__(self, name)

    def configure(self, rules, parts=PARTS, real=(), at=None):
        """Parts are scripted, whatever their type, except those named in `real`."""
        path = self.folder / "config.yaml"
        rules = textwrap.indent(textwrap.dedent(rules), "  ")
        path.write_text(f"state_dir: state\n{textwrap.dedent(parts)}\nrules:\n{rules}")
        self.config = load(path)
        for section, (settings, part) in SCRIPTED.items():
            swapped = dict(getattr(self.config, section))
            for name in swapped.keys() - set(real):
                shared = {key: value for key, value in swapped[name] if key in settings.model_fields}
                scripted = settings if getattr(swapped[name], "has_history", True) else WithoutHistory
                swapped[name] = scripted.model_construct(**shared, part=self.parts.setdefault(name, part()))
            self.config = replace(self.config, **{section: swapped})
        self.restart(down_for=moment(at) - self.now if at else 0)

    def restart(self, down_for=0):
        """As after `kill -9`: nothing is saved on the way out."""
        self.close()
        self.runtime = VirtualRuntime(self.now + down_for)
        self.runtime.latency = self.latency
        folder.prepare(self.config.state_dir)
        self.store = Store.open(self.config.state_dir, writable=True)
        self.engine = Engine(self.config, self.store, self.runtime)
        self.engine.start()
        self.run(0)

    def close(self):
        if self.engine:
            self.store.db.close()

    @property
    def now(self):
        return self.runtime.now()

    def run(self, seconds=10, tick=5):
        self.runtime.run_for(seconds, self._step, tick)

    def _step(self):
        self.engine.step()
        if not self.store.is_touched:  # A part that changes the state must say so, or the change is not saved.
            assert _stored(self.store.state) == _stored(STATE.validate_json(self.store._seen))

    def run_until(self, time):
        self.run(moment(time) - self.now)

    def skip_to(self, time):
        """Let the host sleep until then."""
        self.runtime.step_clock(moment(time) - self.now)
        self.run()

    def spend(self, usd, at=None, until=None, id=None, source="api", tokens=0, **tags):
        start = moment(at) if isinstance(at, str) else at or self.now
        end = moment(until) if isinstance(until, str) else until or start
        charge = Charge(id or str(next(self._ids)), start, end, micros(Decimal(str(usd))), tokens, 1, labels(**tags))
        self.parts[source].charges[charge.id] = charge

    def resume(self, *rules, **options):
        return self.command(ResumeRequest(rules, **options))

    def command(self, request):
        replies = []
        self.engine.inbox.send(Command(request, replies.append))
        self.run(0)
        (reply,) = replies
        if reply.status == 2:
            raise Refusal("\n".join(reply.lines))
        return "\n".join(reply.lines)

    def status(self):
        return snapshot(self.engine, running=True).public()

    def rule(self, name=None):
        rules = self.status()["rules"]
        rule = rules[name] if name else next(iter(rules.values()))
        return rule["state"], rule["value"]

    def incidents(self):
        return self.status()["incidents"]
