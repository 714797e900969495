"""Under `each: session` and `each: process`. The agents are stand-ins, under a name that only this test uses."""

import json
import os
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from spend_watchdog.config.settings import Config
from spend_watchdog.core.charges import labels
from spend_watchdog.core.ports import Sweep
from spend_watchdog.core.rules import UNLABELLED
from spend_watchdog.core.state import Hold
from spend_watchdog.host import processes, sessions
from spend_watchdog.host.names import unique_label
from spend_watchdog.sources.base import log_source
from spend_watchdog.sources.base.log_format import text_at
from spend_watchdog.sources.claude_code import ClaudeCodeSettings
from spend_watchdog.sources.codex import CodexSettings
from spend_watchdog.targets.process import ProcessSettings
from tests.support import agent_logs
from tests.support.host import eventually


class Workstation:
    def __init__(self, host):
        self.host, self.home = host, host.folder / "home"
        self.app, self.other = host.folder / "app", host.folder / "other"
        for folder in (self.home / "sessions", self.app, self.other):
            folder.mkdir(parents=True)
        sources = {
            "claude": ClaudeCodeSettings(type="claude-code", path=str(self.home)),
            "codex": CodexSettings(type="codex", path=str(self.home)),
        }
        self.target = ProcessSettings(type="process", name=host.agent).build(Config(None, host.state_dir, sources, {}))

    def agent(self, *arguments, folder=None, name=None, script="", **options):
        """A shell under the agent's name. `script` comes before its wait, and starts anything else."""
        path = Path(folder or self.app, arguments[0] if arguments else "main")
        path.write_text(f"{script}\necho; read line")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        line = [name or self.host.agent, path.name, *arguments[1:]]
        child = self.host.spawn(line, executable="sh", cwd=path.parent, **pipes, **options)
        child.stdout.readline()
        return child.pid

    def claude(self, session, **options):
        self.record(pid := self.agent(**options), session)
        return pid

    def record(self, pid, session, ticks_off=0):
        start = int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[19]) + ticks_off
        record = {"pid": pid, "sessionId": session, "procStart": str(start)}
        (self.home / f"sessions/{pid}.json").write_text(json.dumps(record))

    def codex(self, *sessions, command=("exec",), redirect=">>"):
        logs = [self.home / f"sessions/rollout-2026-03-10T09-30-00-{session}.jsonl" for session in sessions]
        for log in logs:
            log.touch()
        return self.agent(*command, script="\n".join(f"exec {n}{redirect}{log}" for n, log in enumerate(logs, 3)))

    def sweep(self, source, session, first=True):
        return Sweep(each="session", only=session, source=source, labels={"project": str(self.app)}, first=first)

    def find(self, sweep):
        found = self.target.find(sweep)
        return {resource.detail.pid for resource in found.resources}, " ".join(found.notes)

    def chosen(self, source, session, first=True):
        return self.find(self.sweep(source, session, first))[0]


@pytest.fixture
def desk(host):
    if not psutil.LINUX:
        pytest.skip("the stand-ins read /proc")
    return Workstation(host)


def children(pid):
    return {child.pid for child in psutil.Process(pid).children(recursive=True)}


def test_only_the_sessions_own_tree_is_stopped_and_again_when_it_is_resumed(desk):
    runaway, bystander = desk.claude("loop", script="sleep 300 &"), desk.claude("calm")
    sweep = desk.sweep("claude", "loop")
    assert desk.find(sweep) == ({runaway, *children(runaway)}, "")
    assert len(desk.target.stop(desk.target.find(sweep).resources, sweep).stopped) == 2
    starting = desk.agent()
    assert desk.chosen("claude", "loop", first=False) == set()
    desk.record(starting, "loop")
    assert desk.chosen("claude", "loop", first=False) == {starting}
    assert set(desk.host.alive("")) == {bystander, starting}


def test_a_record_cannot_point_at_what_the_target_does_not_select(desk):
    desk.record(desk.agent(name=f"editor_{desk.host.token}"), "loop")
    assert desk.chosen("claude", "loop") == set()


def test_a_record_left_by_an_earlier_process_with_the_same_pid_links_nothing(desk):
    desk.record(desk.agent(), "loop", ticks_off=-1)
    assert desk.chosen("claude", "loop", first=False) == set()


@pytest.mark.parametrize(
    "text", [None, "", "[]", '{"procStart": 1e999}', "[" * 60_000, "pipe"], ids=lambda t: str(t)[:9]
)
def test_a_session_that_spoils_its_record_is_found_by_its_folder(desk, text):
    runaway = desk.agent()
    desk.claude("calm"), desk.agent(folder=desk.other), desk.agent("daemon")
    record = desk.home / f"sessions/{runaway}.json"
    if text == "pipe":
        os.mkfifo(record)
    elif text is not None:
        record.write_text(text)
    pids, note = desk.find(desk.sweep("claude", "loop"))
    assert pids == {runaway}
    assert f"this stops every claude in {desk.app}" in note


def test_a_session_with_no_record_stays_chosen_once_its_incident_has_paused_it(desk):
    runaway = desk.agent()
    (found,) = desk.target.find(desk.sweep("claude", "loop")).resources
    holds = {found.id: Hold(found.id, found.label, "agents", "process", {}, incidents=[1])}
    later = replace(desk.sweep("claude", "loop", first=False), holds=holds)
    assert desk.find(replace(later, about={"incident": "1"}))[0] == {runaway}
    assert desk.find(replace(later, about={"incident": "2"}))[0] == set()


def test_a_session_that_has_ended_takes_no_other_with_it_nor_its_launcher_or_helpers(desk):
    named = desk.host.folder / desk.host.agent
    named.symlink_to("/bin/sh")
    (desk.app / "helper").write_text("echo; sleep 300; :")
    (desk.app / "session").write_text(f"{named} helper; :")
    launcher = desk.agent(script=f"{named} session; exit")
    desk.record(psutil.Process(launcher).children()[0].pid, "calm")
    assert desk.chosen("claude", "ended") == set()


def test_codex_is_linked_by_the_log_that_it_writes(desk):
    runaway = desk.codex("loop", "its-sub-agent")
    desk.codex("calm"), desk.codex("not-loop"), desk.codex("loop", redirect="<"), desk.codex()
    assert desk.find(desk.sweep("codex", "loop")) == ({runaway}, "")
    assert desk.chosen("codex", "ended") == set()


@pytest.mark.parametrize("command", [["app-server"], ["an-option", "app-server"]])
def test_a_shared_server_is_stopped_and_the_alert_says_so(desk, command):
    server = desk.codex("loop", "calm", command=command)
    desk.codex("apart")
    pids, note = desk.find(desk.sweep("codex", "loop"))
    assert pids == {server}
    assert "shared server" in note


def test_a_codex_that_keeps_no_log_open_is_found_by_its_folder(desk):
    runaway, _ = desk.codex(), desk.agent(folder=desk.other)
    assert desk.chosen("codex", "loop") == {runaway}


@pytest.mark.parametrize("service", ["opencode", "gemini-cli"])
def test_with_no_link_every_agent_that_could_run_it_is_stopped(desk, service):
    (link := desk.host.folder / "link").symlink_to(desk.app)
    sweep = Sweep(each="session", only="loop", source="otlp", labels={"service": service, "project": str(link)})
    in_folder, _ = {desk.agent(), desk.agent()}, desk.agent(folder=desk.other)
    pids, note = desk.find(replace(sweep, first=False))
    assert pids == in_folder
    assert note.endswith(f"this stops every {service.split('-')[0]} in {link}")
    elsewhere = {desk.agent("serve", folder=desk.other), desk.agent("run", "--session=loop", folder=desk.other)}
    pids, note = desk.find(sweep)
    assert pids == in_folder | elsewhere
    assert note.endswith("in any folder")


@pytest.mark.parametrize("project", ["", "relative", "/nul\0"])
def test_a_folder_that_is_no_path_widens_the_stop_only_to_the_selection(desk, project):
    agents, _ = {desk.agent(), desk.agent(folder=desk.other)}, desk.agent(name=f"editor_{desk.host.token}")
    assert desk.find(Sweep("session", "loop", {"service": "opencode", "project": project}, "otlp"))[0] == agents


@pytest.mark.parametrize("name", ["two  spaces", "é\tß", "long" * 60], ids=["spaces", "tab", "long"])
def test_a_folder_is_found_although_its_label_has_been_tidied(desk, name):
    (folder := desk.other / name).mkdir()
    runaway, _ = desk.agent(folder=folder), desk.agent()
    seen = dict(labels(service="opencode", project=text_at({"cwd": str(folder)}, "cwd")))
    assert desk.find(Sweep("session", "loop", seen, "otlp"))[0] == {runaway}


def test_where_the_watchdog_may_not_look_it_stops_all_of_that_kind_and_says_so(desk, monkeypatch):
    agents = {desk.codex("loop"), desk.codex("calm")}

    def refuse(process):
        raise psutil.AccessDenied

    monkeypatch.setattr(sessions.psutil.Process, "open_files", refuse)
    monkeypatch.setattr(sessions.psutil.Process, "cwd", refuse)
    pids, note = desk.find(desk.sweep("codex", "loop", first=False))
    assert pids == agents
    assert note.endswith("in any folder")


def test_a_process_label_stops_that_tree_alone_and_only_if_it_is_selected(desk):
    agent, _ = desk.agent(script="sleep 300 &"), desk.agent()
    (child,), stranger = children(agent), desk.agent(name=f"editor_{desk.host.token}")

    def chosen(proc):
        return desk.find(Sweep(each="process", only=unique_label(proc)))

    assert chosen(processes.look_up(agent)) == ({agent, child}, "")
    assert chosen(processes.look_up(child)) == ({child}, "")
    assert chosen(processes.look_up(stranger)) == (set(), "")
    assert chosen(processes.look_up(agent)._replace(start=0)) == (set(), "")


@pytest.mark.parametrize(
    "sweep",
    [Sweep("process", UNLABELLED), Sweep("session", UNLABELLED, source="claude"), Sweep("session", "7", source="log")],
)
def test_spend_that_nothing_links_stops_the_whole_selection_and_says_so(desk, sweep):
    agents = {desk.claude("one"), desk.claude("two", folder=desk.other)}
    pids, note = desk.find(sweep)
    assert pids == agents
    assert "this stops all that it selects" in note


def test_calls_stored_with_no_session_by_an_earlier_version_trip_no_cap_but_new_ones_do(world, monkeypatch, caplog):
    parts = "sources: {claude: {type: claude-code, path: home}}"
    log = world.folder / "home/projects/app/log.jsonl"
    agent_logs.append(log, *(agent_logs.reply(f"old{n}", world.now, sessionId=str(n)) for n in range(20)))
    with monkeypatch.context() as earlier_version:
        earlier_version.setattr(log_source, "_labels", lambda project, model, session: labels(project=project))
        world.configure("day: {sources: claude, spend: 100, within: 1d}", parts, real=["claude"])
        world.run()
    assert world.rule() == ("ok", pytest.approx(1.2))
    world.configure("cap: {sources: claude, each: session, spend: 1, within: 1d}", parts, real=["claude"])
    world.run()
    assert world.incidents() == []
    agent_logs.append(log, *(agent_logs.reply(f"new{n}", world.now, sessionId=None) for n in range(20)))
    eventually(lambda: world.run() or world.incidents())
    assert world.rule() == ("tripped", pytest.approx(1.2))
    assert "project /work/app: $1.20" in caplog.text


def test_one_rule_over_two_agents_pauses_one_session_across_a_restart_and_shows_it_by_name(desk, host):
    host.configure(f"""
        timezone: UTC
        sources: {{claude: {{type: claude-code, path: home}}, codex: {{type: codex, path: home}}}}
        targets: {{agents: {{type: process, name: {host.agent}, action: pause}}}}
        rules: {{cap: {{sources: [claude, codex], each: session, spend: 1, within: 1d, stop: agents}}}}
    """)
    runaway, bystanders = desk.claude("loop"), [desk.claude("calm"), desk.codex()]
    now = time.time()
    for session, count in (("loop", 20), ("calm", 10)):
        replies = [agent_logs.reply(f"{session}{n}", now, sessionId=session, cwd=str(desk.app)) for n in range(count)]
        agent_logs.append(desk.home / f"projects/app/{session}.jsonl", *replies)

    def paused():
        return [pid for pid in host.alive() if processes.look_up(pid).paused]

    host.start()
    host.until(lambda seen: seen["incidents"] and seen["incidents"][0]["targets"] == {"agents": "stopped"})
    assert paused() == [runaway]
    name = f"app, {time.strftime('%Y-%m-%d %H:%M', time.gmtime(now))}"
    assert name in host.cli("status").stdout
    eventually(lambda: any("CRITICAL cap tripped" in line and name in line for line in host.log().splitlines()))

    host.crash()
    os.kill(runaway, signal.SIGKILL)
    resumed = desk.claude("loop")
    host.start()
    eventually(lambda: paused() == [resumed])
    assert host.cli("resume", "cap").returncode == 0
    assert (paused(), set(host.alive())) == ([], {resumed, *bystanders})
