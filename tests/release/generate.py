"""Makes `pinned/` by running a release: python -m tests.release.generate CHECKOUT"""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from threading import Thread
from urllib.request import Request

from tests.release.machine import CRASHED, DUMP, HTTP, LOGS, PINNED, RESTARTED, Machine

INPUTS = ("config.yaml", "bin/systemctl")
CLAUDE_LOG = "home/.claude/projects/app/session.jsonl"
CODEX_LOG = "home/.codex/sessions/2026/03/10/rollout-2026-03-10T10-00-00-thread1.jsonl"
USAGE_LOG = "logs/usage.jsonl"
SONNET = "claude-sonnet-4-5"
# Old enough to be merged into quarter hours; single but not read again; and inside the hour that is read again.
TIMES = ("2026-03-05T09:01:00Z", "2026-03-10T08:00:00Z", "2026-03-10T10:50:00Z")


def providers():
    openai = {"model": "gpt-4-turbo", "api_key_id": "key_agent", "project_id": "proj_research", "batch": False}
    openai |= {"service_tier": "default", "input_tokens": 80_000, "output_tokens": 1500, "num_model_requests": 1}
    anthropic = {"model": SONNET, "api_key_id": "apikey_agent", "workspace_id": "wrkspc_main"}
    anthropic |= {"service_tier": "standard", "context_window": "0-200k", "speed": "standard"}
    anthropic |= {"uncached_input_tokens": 150_000, "cache_read_input_tokens": 40_000, "output_tokens": 10_000}
    anthropic["cache_creation"] = {"ephemeral_5m_input_tokens": 2000, "ephemeral_1h_input_tokens": 0}
    anthropic["server_tool_use"] = {"web_search_requests": 0}
    counts = {"InputTokenCount": 100_000, "OutputTokenCount": 2000, "Invocations": 4}
    return {
        "openai": {"limit": 50_000, "usage": dict.fromkeys(TIMES, openai)},
        "anthropic": {"status": "active", "usage": dict.fromkeys(TIMES, anthropic)},
        "openrouter": {"disabled": False, "usage": 100},
        "litellm": {"blocked": False, "spend": 200},
        "bedrock": {
            "profile": "abcdef123456",
            "model": f"anthropic.{SONNET}-20250929-v1:0",
            "metrics": {name: dict.fromkeys(TIMES, count) for name, count in counts.items()},
        },
        "bill": {f"2026-03-{day:02}": {"UnblendedCost": {"Amount": "12.5", "Unit": "USD"}} for day in (2, 9, 10)},
        "hourly": {"m5.large": {"USD": "0.096"}, "g5.12xlarge": {"USD": "5.672"}},
        "instances": {"i-0000000000000000a": instance("m5.large", "2026-03-10T09:00:00Z")},
        "iam": {"policies": [], "access keys": {"KEYINUSE000000000": "Active", "KEYRETIRED0000000": "Inactive"}},
    }


def instance(kind, launched):
    return {"type": kind, "state": "running", "launched": launched, "stopped": ""}


def append(machine, name, *records):
    path = machine.root / name
    machine.write(name, (path.read_text() if path.exists() else "") + "".join(f"{compact(r)}\n" for r in records))


def compact(record):
    return json.dumps(record, separators=(",", ":"))


def write_history(machine):
    spent = {"usd": 1.25, "key": "nightly", "project": "research"}
    old = ("2026-01-20T03:00:00Z", "2026-01-20T15:00:00Z", "2026-03-05T09:01:00Z", "2026-03-05T09:02:00Z")
    append(machine, USAGE_LOG, *({"time": at, **spent} for at in old))
    tokens = {"input_tokens": 20_000, "output_tokens": 1000}
    append(
        machine,
        USAGE_LOG,
        {"time": "2026-03-10T09:00:00Z", "model": "house-model", **tokens},  # Has no price, so it is an estimate.
        {"time": "2026-03-10T10:00:00Z", "model": "gpt-4-turbo", "id": "call-1", **tokens},
        {"time": "2026-03-10T10:40:00Z", "usd": 12},
    )
    append(machine, CODEX_LOG, codex(TIMES[0], "session_meta", id="thread1", cwd="/srv/app"))
    append(machine, CODEX_LOG, codex(TIMES[0], "turn_context", model="gpt-5.4", cwd="/srv/app"))
    for number, at in enumerate(TIMES, 1):
        usage = tokens | {"cache_read_input_tokens": 50_000, "cache_creation_input_tokens": 3000}
        message = {"id": f"msg_{number}", "model": SONNET, "role": "assistant", "usage": usage}
        line = {"type": "assistant", "timestamp": at, "cwd": "/srv/app", "sessionId": "s1", "message": message}
        append(machine, CLAUDE_LOG, line | {"requestId": f"req_{number}"})
        step = tokens | {"cached_input_tokens": 15_000, "total_tokens": 21_000}
        info = {"last_token_usage": step, "total_token_usage": {name: n * number for name, n in step.items()}}
        append(machine, CODEX_LOG, codex(at, "event_msg", type="token_count", info=info))


def codex(at, kind, **payload):
    return {"timestamp": at, "type": kind, "payload": payload}


def call_gateway(machine, content):
    body = {"model": "gpt-4-turbo", "max_tokens": 2000, "messages": [{"role": "user", "content": content}]}
    headers = {"Authorization": "Bearer sk-dummy-key-of-the-agent", "Content-Type": "application/json"}
    with suppress(ConnectionError):  # The daemon is killed under the call that hangs.
        HTTP.open(Request(f"http://{machine.gateway}/v1/chat/completions", compact(body).encode(), headers)).read()


def live(machine):
    """A morning: a resume, a runaway while Slack is down, and a crash."""
    for name in INPUTS:
        machine.write(name, machine.fill((PINNED / "root" / name).read_text()))
    machine.write("unit-is-running", "")
    write_history(machine)
    machine.start("2026-03-10T11:00:00Z")
    call_gateway(machine, "Hello")
    time.sleep(65)  # Old charges are merged a minute after the start.
    machine.stop()

    machine.set_clock("2026-03-10T11:10:00Z")
    resumed = machine.cli("resume", "daily", "--allow", "100")
    assert resumed.returncode == 0, resumed

    known = machine.providers.known
    (machine.root / USAGE_LOG).rename(machine.root / f"{USAGE_LOG}.1")
    append(machine, f"{USAGE_LOG}.1", {"time": "2026-03-10T11:15:00Z", "usd": 2})
    append(machine, USAGE_LOG, *({"time": f"2026-03-10T11:2{n}:00Z", "usd": 20, "key": "loop"} for n in range(3)))
    for usage in (known["openai"]["usage"], known["anthropic"]["usage"]):
        usage["2026-03-10T11:20:00Z"] = usage[TIMES[0]]
    known["openrouter"]["usage"] += 7.5
    known["litellm"]["spend"] += 8.25
    known["instances"]["i-0000000000000000b"] = instance("g5.12xlarge", "2026-03-10T11:20:00Z")
    machine.providers.slack_is_down = True
    machine.start("2026-03-10T11:30:00Z")
    machine.until(lambda: machine.samples("incidents") == [5])
    time.sleep(8)  # For the slowest stops.
    machine.stop()

    machine.start(CRASHED)
    Thread(target=call_gateway, args=[machine, "hang"], daemon=True).start()
    machine.until(machine.providers.call_hangs.is_set)
    time.sleep(5)  # For the rarer kinds of usage, and a save.
    machine.stop(signal.SIGKILL)


def save(name, text):
    (PINNED / name).parent.mkdir(parents=True, exist_ok=True)
    (PINNED / name).write_text(text)


def save_json(name, value):
    save(name, json.dumps(value, indent=1) + "\n")


def save_machine(machine):
    root = machine.root
    for path in [*root.glob(LOGS), *root.glob("state/held*"), root / "state/daemon.pid", root / "commands.txt"]:
        save(f"root/{path.relative_to(root)}", machine.blank(path.read_text()))
    with closing(sqlite3.connect(root / "state/watchdog.db")) as db:
        version = db.execute("PRAGMA user_version").fetchone()[0]
        # Not `iterdump`: it rounds times to 15 digits.
        lines = [f"PRAGMA user_version = {version};", "BEGIN;"]
        for kind, name, sql in db.execute("SELECT type, name, sql FROM sqlite_master WHERE sql NOT NULL").fetchall():
            rows = db.execute(f"SELECT * FROM {name}") if kind == "table" else ()
            lines += [f"{sql};", *(f"INSERT INTO {name} VALUES ({', '.join(map(literal, row))});" for row in rows)]
    save(f"root/{DUMP}", machine.blank("\n".join([*lines, "COMMIT;\n"])))
    save_json("providers.json", machine.providers.known)


def literal(value):
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return "NULL" if value is None else repr(value)


def save_configs(machine, checkout):
    """`init` looks at the processes around it, so it runs where there are none."""
    alone = ["unshare", "--map-root-user", "--pid", "--net", "--fork", "--mount-proc"]
    subprocess.run([*alone, *machine.command("init", config="init.yaml")], env=machine.environment(), check=True)
    written = (machine.root / "init.yaml").read_text().replace(str(checkout), str(machine.root))  # The schema's path.
    save("root/configs/init.yaml", machine.blank(written))
    for example in (checkout / "deploy/examples").glob("*.yaml"):
        save(f"root/configs/{example.name}", example.read_text())


def save_answers(machine):
    """What the release itself says of the saved files."""
    configs = sorted(path.name for path in (machine.root / "configs").iterdir())
    save_json("answers/configs.json", {name: machine.json("status", config=f"configs/{name}") for name in configs})
    save_json("answers/opened.json", machine.figures())
    machine.start(RESTARTED)
    machine.until(lambda: machine.samples("alert_waiting") == [0])
    save_json("answers/restarted.json", machine.figures() | {"metrics": machine.metrics()})


def main(checkout):
    for name in ("answers", "root/configs", "root/home", "root/logs", "root/state"):
        shutil.rmtree(PINNED / name, ignore_errors=True)
    with tempfile.TemporaryDirectory() as root, closing(Machine(Path(root), providers(), checkout)) as machine:
        live(machine)
        original = machine.figures()
        save_machine(machine)
        save_configs(machine, checkout)
    with tempfile.TemporaryDirectory() as root, closing(Machine.restored(Path(root), checkout)) as machine:
        assert machine.figures()["report"] == original["report"], "saving and restoring changed the state"
        save_answers(machine)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
