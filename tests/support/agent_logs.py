"""Writes logs in the shapes that Claude Code and Codex do, for tests and benchmarks."""

import json
import os
from collections import Counter
from datetime import UTC, datetime

PROMPT = "the launch code is swordfish"


def stamp(time):
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def append(path, *records, written=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        for record in records:
            line = record if isinstance(record, bytes) else json.dumps(record, separators=(",", ":")).encode() + b"\n"
            file.write(line)
    if written is not None:
        os.utime(path, (written, written))


def reply(id, time, input=15_000, output=1000, model="claude-sonnet-4-5", text=PROMPT, usage=None, **fields):
    """One line of a Claude Code reply: $0.06 as it stands."""
    counts = {"input_tokens": input, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    return {
        "isSidechain": False,
        "cwd": "/work/app",
        "sessionId": "s1",
        "version": "2.1.0",
        "message": {
            "model": model,
            "id": id,
            "role": "assistant",
            "content": [{"type": "text", "text": text}],
            "usage": counts | {"output_tokens": output} | (usage or {}),
        },
        "requestId": f"req_{id}",
        "type": "assistant",
        "timestamp": stamp(time),
        **fields,
    }


def prompt(time, text=PROMPT, **fields):
    return {"type": "user", "message": {"role": "user", "content": text}, "timestamp": stamp(time), **fields}


def usage(input, cached=0, output=0):
    counts = {"input_tokens": input, "cached_input_tokens": cached, "output_tokens": output}
    return counts | {"reasoning_output_tokens": output // 2, "total_tokens": input + output}


class Rollout:
    """One Codex session. `kinds` is how each step is logged: as an event, a record, or both in that order."""

    def __init__(self, home, id, time, kinds=("event",), model="gpt-5.4", **meta):
        self.home, self.id, self.kinds = home, id, kinds
        day = datetime.fromtimestamp(time, UTC)
        self.path = home / f"sessions/{day:%Y/%m/%d}/rollout-{day:%Y-%m-%dT%H-%M-%S}-{id}.jsonl"
        self.lines = []
        self.total = usage(0)
        self.log(time, "session_meta", id=id, cwd="/work/app", base_instructions=PROMPT, **meta)
        if model:
            self.log(time, "turn_context", model=model, cwd="/work/app")

    def log(self, time, type, /, **payload):
        self.lines.append({"timestamp": stamp(time), "type": type, "payload": payload})
        append(self.path, self.lines[-1])

    def step(self, time, input=100_000, cached=0, output=0):
        """$0.25 as it stands."""
        used = usage(input, cached, output)
        self.total = {name: count + used[name] for name, count in self.total.items()}
        response = f"resp_{self.id}_{len(self.lines)}"
        for kind in self.kinds:
            if kind == "record":
                self.log(time, "token_usage_record", response_id=response, usage=used, turn_token_usage=self.total)
            else:
                info = {"total_token_usage": self.total, "last_token_usage": used}
                self.log(time, "event_msg", type="token_count", info=info)

    def fork(self, id, time, spawned=False, replay="restamped", pace=0.001):
        """`replay` is restamped, verbatim, events (as a sub-agent: no records) or None."""
        link = {"source": {"subagent": {"thread_spawn": {"parent_thread_id": self.id}}}}
        child = Rollout(self.home, id, time, self.kinds, **(link if spawned else {"forked_from_id": self.id}))
        if replay:
            kept = [line for line in self.lines if replay != "events" or line["type"] != "token_usage_record"]
            if replay != "verbatim":
                kept = [line | {"timestamp": stamp(time + index * pace)} for index, line in enumerate(kept)]
            append(child.path, *kept)
            child.lines += kept
            child.total = self.total
        return child

    def archive(self):
        (folder := self.home / "archived_sessions").mkdir(exist_ok=True)
        self.path = self.path.rename(folder / self.path.name)


def watch(world, kind, agent=None, rules="r: {sources: logs, spend: 1000, within: 1h}", more="", **options):
    """Run `world` on a real source named `logs`, whose home is the agent's, or else `home`."""
    parts = f"timezone: UTC\nsources: {{logs: {{type: {kind}, path: {agent.home if agent else 'home'}}}}}\n"
    parts += f'alerts: {{team: {{type: slack, webhook_url: "http://127.0.0.1:1/scripted"}}}}\n{more}'
    world.configure(rules, parts, real=["logs"], **options)


def total(world):
    world.run(1)
    return world.rule()[1]


def sessions(world):
    """Each session's dollars by its id, and the names that were given."""
    world.run(1)
    spent = Counter()
    for entry in world.store.ledger.entries("logs", 0):
        spent[dict(entry.charge.labels).get("session")] += entry.charge.usd
    return {session: usd / 10**6 for session, usd in spent.items()}, world.store.health["logs"].names
