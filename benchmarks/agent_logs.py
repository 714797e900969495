"""Claude Code and Codex logs: our totals beside ccusage's, the first read, the idle cost and the time to a stop.

    python -m benchmarks.agent_logs [--ccusage PATH] [--only totals,first-read,flood,idle] [--json]

PATH is the `ccusage` command of an npm install. It runs offline, with a scratch HOME.
"""

import argparse
import compileall
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

import spend_watchdog
from tests.support.agent_logs import Rollout, append, prompt, reply
from tests.support.host import PROGRAM, Host

AGENTS = {"claude-code": "claude", "codex": "codex"}  # Our name, and ccusage's.
FILLER = 'def total(rows):\n    return sum(row["usage"] for row in rows)\n'


def claude_logs(home, dice, now, sessions, shape="plain", padding=1):
    """Write them, and give the true number of tokens."""
    truth = 0
    for session in range(sessions):
        folder, lines = home / f"projects/-work-app{session % 20}", []
        for turn in range(100):
            at, id = now - 20_000 + session * 10 + turn * 20, f"msg_{session}_{turn}"
            input, output, read, written = (dice.randint(2, most) for most in (50, 2000, 90_000, 5000))
            cache = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
            truth += input + output + read + written
            if shape == "advisor" and turn % 10 == 0:
                advice = {"type": "advisor_message", "model": "claude-opus-4-8", "input_tokens": 900}
                cache["iterations"] = [advice | {"output_tokens": 100}]
                truth += 1000
            lines.append(prompt(at, FILLER * dice.randint(1, 120) * padding))
            for block in (1, 1, output) if shape == "streamed" else (output, output):
                text = FILLER * dice.randint(1, 20) * padding
                lines.append(reply(id, at + 1, input, block, text=text, usage=cache, sessionId=f"s{session}"))
        append(folder / f"s{session}.jsonl", *lines)
        if shape == "resumed":
            append(folder / f"r{session}.jsonl", *(line | {"sessionId": f"r{session}"} for line in lines[:90]))
        if shape == "side conversations":
            aside = (line | {"isSidechain": True, "requestId": f"req_new{n}"} for n, line in enumerate(lines[:90]))
            append(folder / f"s{session}/subagents/agent-aside.jsonl", *aside)
    return truth


def codex_logs(home, dice, now, sessions, shape="plain", padding=1):
    truth = 0

    def work(rollout, since, steps):
        nonlocal truth
        for step in range(1, steps + 1):
            input, output = dice.randint(5000, 90_000), dice.randint(10, 2000)
            text = FILLER * dice.randint(1, 160) * padding
            rollout.log(since + step * 20, "response_item", type="function_call_output", output=text)
            rollout.step(since + step * 20, input, input // 2, output)
            truth += input + output
            if shape == "repeated events":
                append(rollout.path, rollout.lines[-1])

    for session in range(sessions):
        at = int(now) - 20_000 + session * 10
        parent = Rollout(home, f"s{session}", at, ("record", "event") if shape == "records" else ("event",))
        work(parent, at, 100)
        if shape in ("forks", "sub-agents", "forks of forks"):
            for number in range(3):
                spawned, forked = shape == "sub-agents", at + 3000 + number * 200
                child = parent.fork(f"f{session}x{number}", forked, spawned, pace=0.001)
                work(child, forked, 5)
                parent = child if shape == "forks of forks" else parent
        if shape == "archived":
            parent.archive()
    return truth


WRITERS = {"claude-code": claude_logs, "codex": codex_logs}
SHAPES = {
    "claude-code": ("plain", "streamed", "resumed", "side conversations", "advisor"),
    "codex": ("plain", "repeated events", "records", "archived", "forks", "sub-agents", "forks of forks"),
}


def timed(command, env=None):
    """Its JSON, and its seconds, CPU seconds and peak MiB."""
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as process:
        output = process.stdout.read()
        used = os.wait4(process.pid, 0)[2]
    cost = {"seconds": time.monotonic() - began, "cpu": used.ru_utime + used.ru_stime, "mib": used.ru_maxrss / 1024}
    return json.loads(output), {name: round(figure, 2) for name, figure in cost.items()}


def ours(kind, home):
    """The whole of `check`, from the start of Python, with no state."""
    config = home.parent / "config.yaml"
    rules = "rules: {all: {sources: logs, tokens: 1e12, within: 2d}}"
    config.write_text(f"state_dir: state\nsources: {{logs: {{type: {kind}, path: home}}}}\n{rules}\n")
    report, cost = timed([*PROGRAM, "check", "-c", str(config), "--json"])
    return report["rules"]["all"]["value"], cost


def theirs(ccusage, kind, home):
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(home.parent),
        "CLAUDE_CONFIG_DIR": str(home),
        "CODEX_HOME": str(home),
    }
    report, cost = timed([ccusage, AGENTS[kind], "daily", "--json", "--offline"], env)
    return report["totals"]["totalTokens"], cost


def totals(ccusage):
    rows = {}
    for kind, shapes in SHAPES.items():
        for shape in shapes:
            with tempfile.TemporaryDirectory() as scratch:
                home = Path(scratch, "home")
                row = {"truth": WRITERS[kind](home, random.Random(1), time.time(), 5, shape, padding=0)}
                row["ours"] = ours(kind, home)[0]
                rows[f"{kind}, {shape}"] = row | ({"ccusage": theirs(ccusage, kind, home)[0]} if ccusage else {})
    return rows


def first_read(ccusage):
    rows = {}
    for kind, write in WRITERS.items():
        with tempfile.TemporaryDirectory() as scratch:
            home = Path(scratch, "home")
            truth = write(home, random.Random(1), time.time(), 330 if kind == "claude-code" else 350)
            size = round(sum(path.stat().st_size for path in home.rglob("*.jsonl")) / 1e6)
            readers = {"ours": ours} | ({"ccusage": lambda *place: theirs(ccusage, *place)} if ccusage else {})
            runs = [{name: read(kind, home) for name, read in readers.items()} for _ in range(5)]
            best = {name: min((run[name] for run in runs), key=lambda run: run[1]["seconds"]) for name in readers}
            for name, (tokens, cost) in best.items():
                rows[f"{kind}, {size} MB, {name}"] = cost | {"exact": tokens == truth}
            if ccusage:
                ratios = {key: round(best["ours"][1][key] / best["ccusage"][1][key], 1) for key in ("seconds", "cpu")}
                rows[f"{kind}, ours as a multiple of ccusage"] = ratios
            write(small := Path(scratch, "small/home"), random.Random(1), time.time(), 1, padding=0)
            rows[f"{kind}, one small log, ours"] = min(
                (ours(kind, small)[1] for _ in range(3)), key=lambda c: c["seconds"]
            )
    return rows


def flood(ccusage):
    """A gigabyte of other records, one line of 100 MB among them, and then 24 steps."""
    with tempfile.TemporaryDirectory() as scratch:
        rollout = Rollout(home := Path(scratch, "home"), "loop", time.time() - 100)
        noise = json.dumps({"type": "response_item", "payload": {"output": FILLER * 4}}).encode() + b"\n"
        append(rollout.path, *[noise * (10**6 // len(noise))] * 900, b'{"output":"', *[b"x" * 10**6] * 100, b'"}\n')
        for step in range(24):
            rollout.step(time.time() - step)
        tokens, cost = ours("codex", home)
        return {"codex, 1 GB, ours": cost | {"exact": tokens == 2_400_000}}


def idle(ccusage):
    """5,000 logs in 1,050 folders, all inside the rule's window. Then lines that each cross the limit."""
    with tempfile.TemporaryDirectory() as scratch, closing(Host(Path(scratch))) as host:
        projects, now = host.folder / "home/projects", time.time()
        logs = [projects / f"p{n % 50}" / (f"s{n}.jsonl" if n % 10 else f"s{n}/subagents/a.jsonl") for n in range(5000)]
        for number, log in enumerate(logs):
            append(log, reply(f"old{number}", now - 7200, 1, 1), written=now - 7200 + number)
        host.configure(f"""
            sources: {{logs: {{type: claude-code, path: home}}}}
            targets: {{agent: {{type: process, name: {host.agent}}}}}
            rules:
              burst: {{sources: logs, spend: 1, within: 1m, stop: agent}}
              all: {{sources: logs, calls: 1e9, within: 1d}}
        """)
        host.start()
        host.until(lambda seen: "5000" in json.dumps(seen["rules"]["all"]))
        time.sleep(5)
        daemon = psutil.Process(host.daemon.pid)
        before = sum(daemon.cpu_times()[:2])
        time.sleep(30)
        share, memory = (sum(daemon.cpu_times()[:2]) - before) / 30, daemon.memory_info().rss / 2**20
        rows = {"5,000 idle logs, the whole daemon": {"percent of a core": round(share * 100, 2), "mib": round(memory)}}
        places = {"the active log": lambda n: logs[-1], "a dormant log": lambda n: logs[n]}
        for name, place in (places | {"a new log in a new folder": lambda n: projects / f"new{n}/s.jsonl"}).items():
            waits = []
            for number in range(3):
                agent = host.launch()
                time.sleep(random.random())
                began = time.monotonic()
                append(place(number), reply(f"{name}{number}", time.time(), output=100_000))
                agent.wait(60)
                waits.append(time.monotonic() - began)
                host.cli("resume", "burst")
            rows[f"seconds from a line in {name} to the kill"] = {
                "median": round(statistics.median(waits), 2),
                "worst": round(max(waits), 2),
            }
        return rows


def main():
    parts = {"totals": totals, "first-read": first_read, "flood": flood, "idle": idle}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ccusage", type=os.path.abspath, metavar="PATH")
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(parts))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    compileall.compile_dir(Path(spend_watchdog.__file__).parent, quiet=1)  # As an install does.
    results = {name: parts[name](options.ccusage) for name in options.only}
    if options.json:
        print(json.dumps(results))
        return
    for name, rows in results.items():
        print(name)
        for label, figures in rows.items():
            print(f"  {label:<60}", "  ".join(f"{key} {value}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
