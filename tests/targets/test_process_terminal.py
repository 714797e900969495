"""A pause of an agent that runs in a real bash, on a real terminal."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from spend_watchdog.core.ports import Sweep
from spend_watchdog.core.state import Hold
from spend_watchdog.host import cgroups, processes, terminal, tree
from tests.support.host import PROGRAM, eventually
from tests.targets.test_process import needs_root, stop, target

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="only Linux can pause a process without its shell noticing")

# It has threads, and takes keys one at a time. Its clock shows whether it runs.
AGENT = """
import os, signal, sqlite3, threading, time, tty
def tick():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Python handles it only in the main thread.
    while True:
        with open("clock", "a") as clock:
            clock.write(".")
        time.sleep(0.005)
signal.signal(signal.SIGTERM, lambda *_: (open("saved", "w").close(), os._exit(0)))
signal.signal(signal.SIGHUP, lambda *_: os._exit(0))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
tty.setraw(0)
with open("keys", "wb", buffering=0) as keys:
    threading.Thread(target=tick, daemon=True).start()
    while True:
        keys.write(key := os.read(0, 100))
        if key in (b"w", b"W"):  # It writes to a database until it is continued after a pause, or for ever.
            db = sqlite3.connect("shared.db", isolation_level=None)
            db.executescript("PRAGMA journal_mode = WAL; BEGIN IMMEDIATE")
            open("writing", "w").close()
            signal.sigwait([signal.SIGCONT if key == b"w" else signal.SIGUSR1])
            db.execute("COMMIT")
"""


class Window:
    def __init__(self, host, group):
        self.host, self.folder, self.held = host, host.folder, []
        self.pauser = target(host, name=host.agent, action="pause")
        (host.folder / host.agent).write_text(AGENT)
        self.keyboard, screen = os.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), screen)
        self.shell = host.spawn(["setsid", "--ctty", "bash", "--norc", "-i"], cwd=host.folder, **streams)
        os.close(screen)
        if group:
            (group / "cgroup.procs").write_text(str(self.shell.pid))
        self.type(f"{sys.executable} {host.agent}\n")
        eventually((host.folder / "clock").exists)
        (self.agent,) = host.alive()

    def type(self, text):
        os.write(self.keyboard, text.encode())

    def pause(self):
        return stop(self.pauser, Sweep(hold=self.held.extend))

    def resume(self):
        for resource, undo in self.held:
            self.pauser.undo(Hold(resource.id, resource.label, "t", "process", undo))

    def runs(self):
        before = (self.folder / "clock").stat().st_size
        with suppress(AssertionError):
            return eventually(lambda: (self.folder / "clock").stat().st_size > before + 1, patience=0.15)
        return False

    def has_its_terminal(self):
        return processes.look_up(self.agent).in_foreground

    def keys_up_to_escape(self):
        self.type("\x1b")
        eventually(lambda: b"\x1b" in (self.folder / "keys").read_bytes())
        return (self.folder / "keys").read_bytes()

    def shell_has_run(self, name):
        """Whether it made that file, by the time that it runs a later command."""
        eventually(lambda: self.type("\ntouch later\n") or (self.folder / "later").exists())
        return (self.folder / name).exists()

    def tracer(self):
        return int(Path(f"/proc/{self.agent}/status").read_text().partition("TracerPid:")[2].split()[0])


@pytest.fixture(params=["freezer", "tracer"])
def window(request, host, monkeypatch):
    """`freezer`, `tracer` or `neither` is the way of pausing that is open."""
    group = request.getfixturevalue("cgroup") if request.param == "freezer" else None
    if group is None:
        monkeypatch.setattr(cgroups, "of", lambda pid, prefix="": None)
    if request.param == "neither":
        monkeypatch.setattr(terminal, "_trace", lambda proc: False)
        monkeypatch.setattr(terminal, "can_pause_unnoticed", lambda proc: False)
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    if request.param == "tracer" and yama.exists() and int(yama.read_text()) > (2 if os.geteuid() == 0 else 0):
        pytest.skip("Yama forbids ptrace here")
    made = Window(host, group)
    yield made
    os.close(made.keyboard)


def test_the_agent_has_its_keyboard_back_and_what_was_typed_reaches_nobody(window):
    group = Path(f"/proc/{window.agent}/cgroup").read_text()
    assert window.pauser.probe() == []
    outcome = window.pause()
    assert (len(outcome.stopped), outcome.survivors, outcome.notes) == (1, [], [])
    window.type("touch typed\n")
    assert not window.runs()
    assert window.has_its_terminal()
    assert [resource.running for resource in window.pauser.find(Sweep()).resources] == [False]
    window.resume()
    assert window.keys_up_to_escape() == b"\x1b"
    assert Path(f"/proc/{window.agent}/cgroup").read_text() == group
    eventually(lambda: not window.tracer())
    window.resume()  # An undo may be repeated after a crash.
    os.kill(window.agent, signal.SIGKILL)
    eventually(lambda: not window.host.alive())
    assert not window.shell_has_run("typed")


@pytest.mark.parametrize("window", ["freezer"], indirect=True)
def test_a_frozen_agent_whose_window_is_closed_still_counts_as_paused(window):
    window.pause()
    window.shell.kill()
    eventually(lambda: not processes.look_up(window.agent).terminal)
    assert [resource.running for resource in window.pauser.find(Sweep()).resources] == [False]


@pytest.mark.parametrize("window", ["freezer"], indirect=True)
def test_a_hold_from_before_the_freeze_thaws_it_too(window):
    """A hold keeps its first data, which names no cgroup if an earlier version paused the agent."""
    window.pause()
    for _, undo in window.held:
        del undo["freezer"]
    window.resume()
    assert window.keys_up_to_escape() == b"\x1b"


@pytest.mark.parametrize("window", ["freezer"], indirect=True)
def test_a_cgroup_with_an_odd_name_is_not_taken_for_a_frozen_one(window, cgroup):
    (frozen := cgroup / "spend-watchdog-pause-1").mkdir()
    (frozen / "cgroup.freeze").write_text("1")
    (own := cgroup / f"{frozen.name}\rodd").mkdir()
    (own / "cgroup.procs").write_text(str(window.agent))
    assert len(window.pause().stopped) == 1
    assert not window.runs()


@pytest.mark.parametrize("grace", ["0s", "20s"])
def test_a_kill_after_the_pause_keeps_its_grace_and_gives_the_shell_nothing_to_run(window, grace):
    window.pause()
    window.type("touch typed\n")
    assert stop(target(window.host, name=window.host.agent, grace=grace)).survivors == []
    assert (window.folder / "saved").exists() == (grace != "0s")
    assert not window.shell_has_run("typed")
    window.resume()
    assert not any(os.path.exists(undo.get("freezer", "")) for _, undo in window.held)


def test_a_write_to_a_shared_database_may_finish_so_that_other_sessions_are_not_locked_out(window, monkeypatch):
    monkeypatch.setattr(tree, "_WAIT_FOR_WRITE", 30)
    window.type("w")
    eventually((window.folder / "writing").exists)
    assert len(window.pause().stopped) == 1
    assert not window.runs()
    assert window.has_its_terminal()
    with closing(sqlite3.connect(window.folder / "shared.db", timeout=0)) as db:
        db.execute("BEGIN IMMEDIATE")


@pytest.mark.parametrize("window", ["freezer"], indirect=True)
def test_a_write_that_never_ends_does_not_escape_the_pause(window):
    window.type("W")
    eventually((window.folder / "writing").exists)
    assert len(window.pause().stopped) == 1
    assert not window.runs()


@pytest.mark.parametrize("window", ["tracer"], indirect=True)
def test_the_pause_holds_if_the_tracer_is_killed(window):
    window.pause()
    tracer = psutil.Process(window.tracer())
    assert tracer.ppid() != os.getpid()
    tracer.kill()
    eventually(lambda: psutil.Process(window.agent).status() == psutil.STATUS_STOPPED)
    assert not window.runs()


@pytest.mark.parametrize("window", ["neither"], indirect=True)
def test_where_no_safe_way_is_open_it_is_paused_and_check_and_the_alert_say_the_cost(window):
    (finding,) = window.pauser.probe()
    assert finding.kind == "warning"
    assert "Its shell runs whatever is typed there" in finding.text
    assert window.pause().notes == [finding.text]
    eventually(lambda: not window.has_its_terminal())
    assert not window.runs()


@pytest.mark.parametrize("window", ["freezer"], indirect=True)
def test_the_pause_holds_when_the_daemon_dies_and_resume_lifts_it_without_one(window, host):
    host.configure(f"""
        sources: {{log: {{type: usage-log, path: usage.jsonl}}}}
        targets: {{agent: {{type: process, name: {host.agent}, action: pause}}}}
        rules: {{burst: {{sources: log, spend: 50, within: 10m, stop: agent}}}}
    """)
    host.spend(60)
    host.start()
    host.until(lambda seen: seen["incidents"] and seen["incidents"][0]["targets"] == {"agent": "stopped"})
    host.crash()
    window.type("touch typed\n")
    assert not window.runs()
    assert host.cli("resume", "burst").returncode == 0
    assert window.keys_up_to_escape() == b"\x1b"


@needs_root
@pytest.mark.skipif(not Path("/usr/bin/setpriv").exists(), reason="needs setpriv, to drop capabilities")
@pytest.mark.parametrize("window", ["freezer"], indirect=True)
def test_check_warns_when_the_watchdog_has_no_right_but_to_signal(window, host, cgroup):
    cgroup.chmod(0o555)
    host.configure(f"""
        sources: {{log: {{type: usage-log, path: usage.jsonl}}}}
        targets: {{agent: {{type: process, name: {host.agent}, action: pause}}}}
        rules: {{burst: {{sources: log, spend: 50, within: 10m, stop: agent}}}}
    """)
    line = ["setpriv", "--bounding-set=-all,+kill,+dac_read_search", *PROGRAM, "check", "-c", str(host.config)]
    output = subprocess.run(line, capture_output=True, text=True).stdout
    assert f"a pause takes the terminal from {host.agent}[{window.agent}]" in output
