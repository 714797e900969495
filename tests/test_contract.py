"""What every registered source, target and alert channel must do. A type with no entry here fails.

A source's entry puts $6 at a stand-in, in parts that take more than one page, poll or file to read.
A target's entry sets up resources to stop, and a bystander. A channel's entry points it at a stand-in.
docs/extending.md shows how to add one.
"""

import json
import shutil
import socket
import time
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path

import httpx2
import psutil
import pytest

from spend_watchdog.config.registry import KINDS
from spend_watchdog.core.ports import Poll
from spend_watchdog.core.units import iso
from spend_watchdog.daemon import control
from spend_watchdog.demo.loopback import Response
from spend_watchdog.demo.standins import SlackStandIn, TwilioStandIn
from tests.support import agent_logs, providers
from tests.support.aws import FAR, HOME, SONNET, aws
from tests.support.entries import SECRET, Entry
from tests.support.fleet import Fleet
from tests.support.host import PROGRAM, eventually, free_port
from tests.support.manager import STUBBORN, private_manager

__all__ = ["aws"]

pytestmark = pytest.mark.filterwarnings(providers.SDK_DEPRECATIONS)

RULE = "r: {sources: it, spend: 1000, within: 2h}"
TEAM = 'alerts: {team: {type: slack, webhook_url: "http://127.0.0.1:1/scripted"}}'


class Bench:
    """Gives entries any fixture by name, and ends what they start."""

    def __init__(self, request, stack):
        self._request, self.enter = request, stack.enter_context

    def __getattr__(self, name):
        return self._request.getfixturevalue(name)


@pytest.fixture
def bench(request, world, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    world.runtime.step_clock(time.time() + 1 - world.now)  # moto and files go by the real clock.
    with ExitStack() as stack:
        yield Bench(request, stack)


class Virtual:
    """Drives the real engine on the test's clock."""

    def __init__(self, bench):
        self.world, self.caplog = bench.world, bench.caplog

    def start(self, rule, parts):
        self.world.configure(rule, f"{parts}\n{TEAM}", real=["it", "lender"])

    def restart(self):
        self.world.restart()

    def trip(self):
        self.world.spend(2000, source="feed")

    def resume(self):
        self.world.resume("r")

    def until(self, check):
        for _ in range(3):
            self.world.run(60, tick=60)
            if check(status := self.world.status()):
                return
        pytest.fail(f"it never happened: {status}")

    def traces(self):
        return [self.caplog.text, *self.world.team.texts(), json.dumps(self.world.status()), *stored(self.world.config)]


class Daemon:
    """Drives `spend-watchdog run`."""

    def __init__(self, host):
        self.host = host

    def start(self, rule, parts):
        self.host.configure(f"{parts}\nrules: {{{rule}}}")
        self.host.start()

    def restart(self):
        if self.host.daemon.poll() is None:
            self.host.crash()
        self.host.start()

    def until(self, check):
        self.host.until(lambda _: check(published(self.host)))

    def traces(self):
        return [self.host.log(), *stored(self.host)]


class Managed:
    """Drives `spend-watchdog run` beside a private systemd."""

    def __init__(self, manager):
        self.manager, self.log = manager, manager.home / "daemon.log"

    def start(self, rule, parts):
        parts = parts.replace("scripted", str(self.manager.usage_log))
        self.manager.write(self.manager.config, f"{parts}\nrules: {{{rule}}}")
        self._run()

    def restart(self):
        self.manager.run("sh", "-c", 'kill -9 "$(cat "$0")"', self.manager.state_dir / "daemon.pid")
        self.daemon.wait()
        (self.manager.state_dir / "status.json").unlink()
        self._run()

    def trip(self):
        self.manager.spend(2000)

    def resume(self):
        assert self.manager.cli("resume", "r").returncode == 0

    def until(self, check):
        eventually(lambda: (status := published(self.manager)) and check(status))

    def traces(self):
        return [self.log.read_text(), *stored(self.manager)]

    def _run(self):
        with self.log.open("ab") as log:
            self.daemon = self.manager.spawn(*PROGRAM, "run", stderr=log)


def published(owner):
    latest = control.read_status(owner.state_dir)
    return latest and latest[0].public()


def stored(owner):
    return [
        path.read_bytes().decode("latin-1")
        for path in owner.state_dir.iterdir()
        if path.suffix != ".tmp" and path.is_file()
    ]


def provider(bench, kind):
    """Four keys in two places, listed two to a page."""
    api = providers.PROVIDERS[kind](lambda: bench.world.now)
    api.secret, api.page_size = SECRET, 2
    keys = [api.add(f"k{n}", "first" if n else "second") for n in range(4)]
    settings = api.source(bench.serve(api.server))

    def fail():
        api.server.fault = lambda request: Response({"error": {"message": f"bad key {SECRET}"}}, 401)
        return lambda: api.server.fail_first()

    return api, keys, settings, fail


def hosted(kind):
    def entry(bench):
        api, keys, settings, fail = provider(bench, kind)
        return Entry(settings.partition(",")[2][:-1], fail, lambda: [api.spend(key, 1.5) for key in keys])

    return entry


def hiding(folder):
    def fail():
        hidden = folder.rename(folder.with_name("hidden"))
        return lambda: hidden.rename(folder)

    return fail


def usage_log(bench):
    folder = bench.world.folder / "logs"
    for name in "abc":
        agent_logs.append(folder / f"{name}.jsonl", {"time": bench.world.now, "usd": 2, "prompt": SECRET})
    return Entry("path: logs/*.jsonl", hiding(folder))


def claude_code(bench):
    home = bench.world.folder / "home"
    for n in range(100):
        agent_logs.append(home / f"projects/p{n % 3}/s.jsonl", agent_logs.reply(f"m{n}", bench.world.now, text=SECRET))
    return Entry("path: home", hiding(home))


def codex(bench):
    home, now = bench.world.folder / "home", bench.world.now
    for day in range(2):
        rollout = agent_logs.Rollout(home, f"s{day}", now - 86400 * day - 60, instructions=SECRET)
        for second in range(12):
            rollout.step(now - second)
    return Entry("path: home", hiding(home))


def refusing(aws):
    return lambda: aws.refuse("*", "AuthFailure")


def fleet(bench, count):
    """One instance to a page."""
    made = Fleet(lambda: bench.world.now)
    bench.aws.on("*", lambda call: made.answer(call._replace(params=call.params | {"MaxResults": "1"})))
    return made, [made.launch(region=FAR if n else HOME, ago=3000) for n in range(count)]


def aws_ec2(bench):
    made, machines = fleet(bench, 3)

    def spend():
        bench.world.runtime.step_clock(machines[0].launched + 3600 - made.now())
        for machine in machines:
            made.stop(machine)

    return Entry("prices: {m5.large: 2}", refusing(bench.aws), spend)


def aws_bedrock(bench):
    for region in (HOME, FAR):
        bench.aws.tokens(f"global.{SONNET}", bench.world.now - 120, region, InputTokenCount=1e6)
    return Entry("", refusing(bench.aws))


def aws_cost_explorer(bench):
    bench.aws.groups_a_page = 1
    for service in ("Amazon S3", "AWS Lambda", "Tax"):
        bench.aws.bill(iso(bench.world.now - 86400)[:10], service, "2")
    return Entry("every: 1m", refusing(bench.aws), window="2d")


def gateway(bench):
    usage = {"prompt_tokens": 200_000, "completion_tokens": 0}
    upstream = bench.serve(lambda request: Response({"model": "gpt-4-turbo", "choices": [], "usage": usage}))
    port, daemon = free_port(), Daemon(bench.host)

    def spend():
        body = {"model": "gpt-4-turbo", "messages": [{"role": "user", "content": SECRET}]}
        with httpx2.Client(headers={"Authorization": f"Bearer {SECRET}"}, timeout=60) as client:
            for _ in range(3):
                client.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body).raise_for_status()

    def fail():
        bench.host.crash()
        taken = bench.enter(closing(socket.create_server(("127.0.0.1", port))))
        daemon.restart()
        return taken.close

    return Entry(f'listen: {port}, upstream: "{upstream}/v1", every: 1s', fail, spend, driver=daemon)


def process(bench):
    agent, bystander = (bench.host.launch("import time; time.sleep(300)", f"--key={SECRET}") for _ in range(2))
    (folder := bench.world.folder / "run").touch()

    def mend():
        folder.unlink()
        folder.mkdir()
        (folder / "pid").write_text(str(agent.pid))

    def down():
        return [psutil.Process(child.pid).status() == psutil.STATUS_STOPPED for child in (agent, bystander)]

    return Entry(f"name: {bench.host.agent}, pidfile: run/pid, action: pause, every: 1m", lambda: mend, down=down)


def systemd(bench):
    manager = bench.enter(private_manager())
    manager.add("bystander.service")

    def down():
        return [not manager.pids(f"{name}.service") for name in ("agent", "bystander")]

    def fail():
        unit = STUBBORN.replace("& wait'", f"& wait' {SECRET}") + f"Environment=KEY={SECRET}\n"
        return lambda: manager.add("agent.service", unit)

    return Entry("units: agent", fail, down=down, restores=False, driver=Managed(manager))


def api_key(bench):
    _, keys, settings, fail = provider(bench, "openai")
    settings = settings.replace("{", "{every: 1d, ", 1)
    selects = f"source: lender, keys: all, except: {keys[-1].id}"
    return Entry(selects, fail, down=lambda: [not key.works for key in keys], sources=f", lender: {settings}")


def ec2(bench):
    _, machines = fleet(bench, 4)

    def down():
        return [machine.state == "stopped" for machine in machines]

    return Entry(f"all: true, except: {machines[-1].id}", refusing(bench.aws), down=down, restores=False)


def aws_identity(bench):
    aws, users = bench.aws, ("one", "two", "bystander")
    for user in users:
        aws.user(user)

    def down():
        return [set(aws.keys(user).values()) == {"Inactive"} for user in users]

    return Entry("users: [one, two]", refusing(aws), down=down)


def command(bench):
    folder = bench.world.folder
    bench.monkeypatch.setenv("TOKEN", SECRET)
    # The selected name is also a pattern, which takes in the bystander if anything expands it.
    names = ("agent*", "agent-bystander")
    for name in names:
        (folder / name).mkdir()
    script = 'test -e mended && rmdir "$@" || { echo "bad $0" >&2; exit 1; }'
    run, undo = [shutil.which("sh"), "-c", script, "${TOKEN}", names[0]], ["mkdir", names[0]]

    def down():
        return [not (folder / name).exists() for name in names]

    return Entry(f"run: {json.dumps(run)}, undo: {json.dumps(undo)}", lambda: (folder / "mended").touch, down=down)


def channel(settings, make_service):
    """`settings` has ADDRESS in the place of the stand-in's host and port."""

    def entry(bench):
        service, accepted, outages = make_service(), [], []

        def answer(request):
            if outages:
                return Response({"code": 20500, "message": f"bad {SECRET}", "error": f"bad {SECRET}"}, 503)
            if request.method == "POST":
                accepted.append(request.body)
            return service(request)

        def fail():
            outages.append(True)
            return outages.clear

        address = bench.serve(answer).removeprefix("http://")
        return Entry(settings.replace("ADDRESS", address), fail, delivered=lambda: accepted)

    return entry


def answered_phone():
    twilio = TwilioStandIn()
    twilio.final = {"status": "completed"}
    return twilio


SOURCES = {
    **{kind: hosted(kind) for kind in providers.PROVIDERS},
    "usage-log": usage_log,
    "claude-code": claude_code,
    "codex": codex,
    "aws-ec2": aws_ec2,
    "aws-bedrock": aws_bedrock,
    "aws-cost-explorer": aws_cost_explorer,
    "gateway": gateway,
}
TARGETS = {
    "process": process,
    "systemd": systemd,
    "api-key": api_key,
    "ec2": ec2,
    "aws-identity": aws_identity,
    "command": command,
}
TWILIO = (
    f'account_sid: AC123456, auth_token: {SECRET}, from: +12025550100, to: +12025550123, base_url: "http://ADDRESS"'
)
ALERTS = {
    "slack": channel(f'webhook_url: "http://ADDRESS/{SECRET}"', SlackStandIn),
    "sms": channel(TWILIO, TwilioStandIn),
    "call": channel(f"{TWILIO}, repeat: 1h", answered_phone),
    "apprise": channel(f'url: "json://agent:{SECRET}@ADDRESS"', SlackStandIn),
}


def entry_for(entries, kind, bench):
    entry = (entries.get(kind) or import_module(f"tests.support.entries.{kind.replace('-', '_')}").entry)(bench)
    return entry, entry.driver or Virtual(bench)


@pytest.mark.parametrize("kind", KINDS["sources"])
def test_a_source_reads_everything_once_and_never_takes_a_failure_for_zero(kind, bench):
    entry, driver = entry_for(SOURCES, kind, bench)

    def shows(state, usd):
        def check(status):
            source = status["sources"]["it"]
            seen = "failing" if source["error"] else source["state"]
            return seen == state and usd in (None, round(status["rules"]["r"]["value"], 2))

        driver.until(check)

    driver.start(
        RULE.replace("2h", entry.window), f"timezone: UTC\nsources: {{it: {{type: {kind}, {entry.settings}}}}}"
    )
    shows("ok", None)
    entry.spend()
    shows("ok", 6)
    driver.restart()
    shows("ok", 6)
    mend = entry.fail()
    shows("failing", 6)
    traces = driver.traces()
    mend()
    shows("ok", 6)
    assert not [trace for trace in (*traces, *driver.traces()) if SECRET in trace]


@pytest.mark.parametrize("kind", KINDS["targets"])
def test_a_target_stops_all_it_selects_and_never_takes_a_failure_for_a_stop(kind, bench):
    entry, driver = entry_for(TARGETS, kind, bench)

    def shows(state):
        driver.until(lambda status: [incident["targets"] for incident in status["incidents"]] == [{"it": state}])

    sources = f"sources: {{feed: {{type: usage-log, path: scripted}}{entry.sources}}}"
    mend = entry.fail()
    rule = RULE.replace("sources: it", "sources: feed, stop: it")
    driver.start(rule, f"timezone: UTC\n{sources}\ntargets: {{it: {{type: {kind}, {entry.settings}}}}}")
    driver.trip()
    shows("failed")
    traces = driver.traces()
    mend()
    for _ in range(2):
        shows("stopped")
        *selected, bystander = entry.down()
        assert (all(selected), bystander) == (True, False)
        driver.restart()
    shows("stopped")
    driver.resume()
    assert entry.down() == [not entry.restores] * len(selected) + [False]
    assert not [trace for trace in (*traces, *driver.traces()) if SECRET in trace]


@pytest.mark.parametrize("kind", KINDS["alerts"])
def test_a_channel_delivers_an_alert_once_and_never_takes_a_failure_for_a_delivery(kind, bench):
    entry, driver = entry_for(ALERTS, kind, bench)
    mend = entry.fail()
    alerts = f"{TEAM[:-1]}, it: {{type: {kind}, {entry.settings}}}}}"
    parts = f"timezone: UTC\nsources: {{feed: {{type: usage-log, path: scripted}}}}\n{alerts}"
    bench.world.configure("runaway: {sources: feed, spend: 1000, within: 2h}", parts, real=["it"])
    driver.trip()
    driver.restart()
    assert bench.world.status()["alerts"]["it"]["error"]
    traces = driver.traces()
    mend()
    driver.restart()
    driver.until(lambda _: entry.delivered())
    driver.restart()
    bench.world.run(60, tick=60)
    assert [b"runaway" in request for request in entry.delivered()] == [True]
    assert not [trace for trace in (*traces, *driver.traces()) if SECRET in trace]


def test_the_source_in_the_docs_reads_every_page(serve):
    code = {}
    exec((Path(__file__).parents[1] / "docs/extending.md").read_text().split("```")[1].removeprefix("python"), code)

    def jobs(request):
        number = int(request.query.get("page", [0])[0])
        job = {"id": str(number), "time": 100, "cents": 200, "model": "m"}
        return Response({"jobs": [job], "next": str(number + 1) if number < 2 else None})

    source = code["AcmeSettings"](type="acme", api_key=SECRET, base_url=serve(jobs)).build(None)
    assert sum(charge.usd for charge in source.read(Poll(200, 0, {})).charges) == 6_000_000
