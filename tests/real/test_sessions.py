"""A cap on each session stops the runaway among real agents, and a pause is safe in tmux."""

import itertools
import json
import os
import re
import secrets
import shlex
import shutil
import time
from contextlib import suppress

import psutil
import pytest

from spend_watchdog.core.errors import Failure
from spend_watchdog.host import cgroups
from tests.real.agents import CLAUDE_CODE, CODEX, GEMINI_CLI, OPENCLAW_BASE_URL, OPENCODE_ANTHROPIC
from tests.real.provider.script import Script, Step
from tests.support.host import eventually

LIMIT = 5
PATIENCE = 240  # OpenClaw is that slow to start on a busy machine.
CALM = "work-calmly"  # The prompt of a session that stays far below the limit.


def using(*agents):
    return pytest.mark.parametrize("agent", agents, ids=lambda agent: agent.title, indirect=True)


class Workstation:
    """A daemon with a cap on each session, and a model that sends any session but a calm one into a loop."""

    def __init__(self, agent, sandbox, model, group):
        self.agent, self.sandbox, self.model, self.group = agent, sandbox, model, group
        self._output_tokens = 100
        # The stand-in keeps a second script for requests with this mark, and bills them apart.
        model.subagent_mark = CALM
        model.script = Script(
            (Step(f"sleep 0.5; echo {n}", output_tokens=self._output_tokens) for n in itertools.count()),
            (Step(f"sleep 1; echo {n}", output_tokens=100) for n in itertools.count()),
        )

    def watch(self):
        rule = {"sources": "logs", "each": "session", "spend": LIMIT, "within": "1d", "stop": "agents"}
        config = {
            "sources": {"logs": {"type": self.agent.source}},
            "targets": {"agents": {"type": "process", "name": self.agent.program, "action": "pause"}},
            "rules": {"cap": rule},
        }
        self.sandbox.write({".config/spend-watchdog/config.yaml": json.dumps(config)})
        self.sandbox.start("spend-watchdog", "run")
        eventually(lambda: self.status().get("sources", {}).get("logs", {}).get("state") == "ok", PATIENCE)

    def status(self):
        with suppress(FileNotFoundError):
            return json.loads((self.sandbox.home / ".local/state/spend-watchdog/status.json").read_text())
        return {}

    def start(self, command, folder="."):
        """In the test's own cgroup, if it has one, since a pause may make another below the agent's."""
        enter = f"echo $$ > {self.group}/cgroup.procs; " if self.group else ""
        return self.sandbox.start("sh", "-ec", f"{enter}mkdir -p {folder}; cd {folder}; {command}; :")

    def start_task(self, prompt, *options, folder="."):
        words = [prompt if word == "work" else word for word in self.agent.start.split()]
        return self.start(shlex.join([*words, *options]), folder)

    def calls(self, calm=False):
        return sum(call.purpose == ("sub-agent" if calm else "task") for call in self.model.bill.calls)

    def has_begun(self, calm=False):
        return eventually(lambda: self.calls(calm), PATIENCE)

    def works_on(self, calm=False):
        before = self.calls(calm)
        return eventually(lambda: self.calls(calm) >= before + 2, PATIENCE)

    def stays_stopped(self, calm=False):
        with_the_one_in_flight = self.calls(calm) + 1
        time.sleep(2)
        return self.calls(calm) <= with_the_one_in_flight

    def run_away(self):
        """Makes the loop dear until the cap has stopped it, and gives the incident."""
        self._output_tokens = 30_000
        eventually(lambda: self.model.bill.usd_for("task") >= LIMIT or self.status()["incidents"], PATIENCE)
        crossed = time.monotonic()
        eventually(lambda: [i for i in self.status()["incidents"] if i["targets"] == {"agents": "stopped"}], PATIENCE)
        spent = self.model.bill.usd_for("task")
        print(f"{self.agent.title}: reported paused {time.monotonic() - crossed:.1f} s after ${LIMIT}, at ${spent:.2f}")
        self._output_tokens = 100
        (incident,) = self.status()["incidents"]
        return incident

    def resume(self):
        self.sandbox.run("spend-watchdog", "resume", "cap")


@pytest.fixture
def group(cache):
    """A cgroup of the test's own, or None if none can be made."""
    try:
        made = cgroups.folder(f"spend-watchdog-test-{secrets.token_hex(6)}")
        made.mkdir()
    except (Failure, OSError):
        yield None
        return
    yield made
    cgroups.kill(made)
    eventually(lambda: "populated 0" in (made / "cgroup.events").read_text())
    for folder, _, _ in os.walk(made, topdown=False):
        os.rmdir(folder)


@pytest.fixture
def desk(group, agent, sandbox, provider):
    provider.websockets = False  # On one, Codex sends its prompt only once, so sessions cannot be told apart by it.
    return Workstation(agent, sandbox, provider.model, group)


def tree(launcher):
    return psutil.Process(launcher.pid).children(recursive=True)


def is_paused(launcher):
    with suppress(psutil.NoSuchProcess):
        return any(process.status() == psutil.STATUS_STOPPED for process in tree(launcher))
    return False


def resume_in_a_new_process(desk, launcher):
    """Its owner kills it and takes up the same session again. It gets no further than its first call."""
    session = desk.status()["incidents"][0]["each"]
    for process in tree(launcher):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    launcher.wait()
    words = desk.agent.resume.replace(
        "--continue", "--resume --last" if desk.agent is CLAUDE_CODE else "--session --last"
    )
    resumed = desk.start(words.replace("latest", session).replace("--last", session))
    eventually(lambda: is_paused(resumed), PATIENCE)
    assert desk.stays_stopped()


@using(CLAUDE_CODE, CODEX)
def test_of_two_sessions_in_one_folder_the_runaway_stays_stopped_and_the_other_works_on(desk):
    runaway = desk.start_task("work")
    assert desk.has_begun()  # Two of them must not set up one home at once.
    calm = desk.start_task(CALM)
    assert desk.has_begun(calm=True)
    desk.watch()
    incident = desk.run_away()
    assert re.search(r"project, \d{4}-\d\d-\d\d \d\d:\d\d", incident["headline"])
    assert len(incident["details"]) == 1  # It has no note that more was stopped.
    assert is_paused(runaway) and desk.stays_stopped()
    resume_in_a_new_process(desk, runaway)
    assert desk.works_on(calm=True) and not is_paused(calm)
    desk.resume()
    assert desk.works_on()


@using(OPENCODE_ANTHROPIC, GEMINI_CLI)
def test_with_no_link_both_sessions_in_the_folder_are_stopped_and_one_elsewhere_is_not(desk):
    runaway = desk.start_task("work")
    assert desk.has_begun()
    beside, elsewhere = desk.start_task(CALM), desk.start_task(CALM, folder="../elsewhere")
    assert desk.has_begun(calm=True)
    desk.watch()
    incident = desk.run_away()
    assert f"this stops every {desk.agent.program} in {desk.sandbox.project}" in incident["details"][-1]
    assert is_paused(runaway) and is_paused(beside) and desk.stays_stopped()
    resume_in_a_new_process(desk, runaway)
    assert not is_paused(elsewhere)


@pytest.mark.timeout(600, func_only=True)
@using(OPENCLAW_BASE_URL)
def test_the_gateway_of_openclaw_is_stopped_with_all_its_sessions(desk):
    desk.sandbox.env["OPENCLAW_GATEWAY_TOKEN"] = "dummy"
    ((path, settings),) = desk.agent.files.items()
    few_plugins = {"plugins": {"allow": ["anthropic"], "slots": {"memory": "none"}}}  # The rest only add work.
    desk.sandbox.write({path: json.dumps(json.loads(settings) | few_plugins)})
    gateway = desk.start("openclaw gateway run --allow-unconfigured --bind loopback")
    eventually(lambda: "18789" in desk.sandbox.run("ss", "-Hltn"), PATIENCE)
    for session, prompt in (("one", "work"), ("two", CALM)):
        desk.start(f"openclaw agent --session-id {session} --message {prompt}")
    assert desk.has_begun() and desk.has_begun(calm=True)
    desk.watch()
    assert "this stops every openclaw" in desk.run_away()["details"][-1]
    assert is_paused(gateway) and desk.stays_stopped() and desk.stays_stopped(calm=True)
    desk.resume()
    assert desk.works_on(calm=True)


def skip_first_run_questions(desk):
    project = str(desk.sandbox.project)
    answers = {
        "hasCompletedOnboarding": True,
        "projects": {project: {"hasTrustDialogAccepted": True}},
        "customApiKeyResponses": {"approved": [CLAUDE_CODE.env["ANTHROPIC_API_KEY"][-20:]]},
    }
    trust = f'{CODEX.files[".codex/config.toml"]}projects."{project}".trust_level = "trusted"\n'
    desk.sandbox.write({".claude.json": json.dumps(answers), ".codex/config.toml": trust})


CLAUDE_OPTIONS = "--permission-mode default --allowedTools=Bash"


@using(CLAUDE_CODE)
def test_a_background_session_is_stopped_and_its_sibling_works_on(desk):
    skip_first_run_questions(desk)
    desk.start(f"claude --bg work {CLAUDE_OPTIONS}; claude --bg {CALM} {CLAUDE_OPTIONS}")
    assert desk.has_begun() and desk.has_begun(calm=True)
    desk.watch()
    desk.run_away()
    assert desk.stays_stopped() and desk.works_on(calm=True)
    desk.resume()
    assert desk.works_on()


class Tmux:
    def __init__(self, desk, command):
        if not shutil.which("tmux"):
            pytest.skip("needs tmux")
        self._sandbox, self._tmux = desk.sandbox, ["tmux", "-S", "../tmux", "-f", os.devnull]
        skip_first_run_questions(desk)
        desk.start(shlex.join([*self._tmux, "new-session", "-d", "-x", "150", "-y", "50", "bash --norc"])).wait()
        self.type(command, "Enter")

    def type(self, *keys):
        self._sandbox.run(*self._tmux, "send-keys", *keys)

    def screen(self):
        return self._sandbox.run(*self._tmux, "capture-pane", "-p")


@pytest.mark.parametrize("way", ["freezer", "tracer"])
@using(CLAUDE_CODE)
def test_in_tmux_nothing_typed_during_a_pause_is_run_or_sent_and_esc_reaches_the_agent(desk, way, monkeypatch):
    if desk.group is None and way == "freezer":
        pytest.skip("needs a writable version 2 cgroup")
    if desk.group and way == "tracer":
        (desk.group / "cgroup.max.descendants").write_text("0")
    sent, reply = [], desk.model.reply
    monkeypatch.setattr(desk.model, "reply", lambda request: sent.append(request.text) or reply(request))
    tmux = Tmux(desk, f"claude work {CLAUDE_OPTIONS}")
    assert desk.has_begun()
    desk.watch()
    assert len(desk.run_away()["details"]) == 1
    assert (psutil.STATUS_TRACING_STOP in desk.sandbox.process_states("claude")) == (way == "tracer")
    tmux.type("touch typed-meanwhile", "Enter")
    assert desk.stays_stopped()
    desk.resume()
    assert desk.works_on()
    tmux.type("Escape")
    eventually(lambda: "Interrupted" in tmux.screen(), PATIENCE)
    assert desk.stays_stopped()
    assert not (desk.sandbox.project / "typed-meanwhile").exists()
    assert not any("typed-meanwhile" in text for text in [*sent, tmux.screen()])


@using(CODEX)
def test_an_interactive_codex_is_stopped_through_its_shared_server(desk):
    Tmux(desk, "codex --sandbox danger-full-access work")
    assert desk.has_begun()
    desk.watch()
    assert "shared server" in desk.run_away()["details"][-1]
    assert desk.stays_stopped()
    desk.resume()
    assert desk.works_on()
