"""Real trees, selected by a name that only this test uses."""

import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from spend_watchdog.config.settings import Config
from spend_watchdog.core.ports import Sweep
from spend_watchdog.core.state import Hold
from spend_watchdog.host import processes
from spend_watchdog.host.names import is_owners_command, script_of
from spend_watchdog.targets import process
from spend_watchdog.targets.process import ProcessSettings
from tests.support.host import eventually
from tests.support.world import PARTS

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to run processes as another user")
NOBODY = 65534

# Shell scripts, whose children do not carry the name that the target selects. Each says when it is ready.
WORKLOADS = {
    "respawning parent": "for i in 1 2 3 4; do sh -c 'while :; do sleep 300; done' & done; echo; wait",
    "forking workers": "for i in 1 2 3 4; do sh -c 'while :; do sleep 300 & sleep 0.005; done' & done; echo; wait",
    "SIGTERM ignorers": "trap '' TERM; for i in 1 2 3 4 5 6; do sleep 300 & done; echo; wait",
    "double-fork orphans": "for i in 1 2 3 4 5; do sh -c 'sleep 300 &'; done; echo; sleep 300; :",
}


def target(host, **settings):
    config = Config(None, host.state_dir, {}, {})
    settings = {key: str(value) for key, value in (settings or {"name": host.agent}).items()}
    return ProcessSettings(type="process", **settings).build(config)


def stop(target, sweep=None):
    sweep = sweep or Sweep()
    return target.stop([resource for resource in target.find(sweep).resources if resource.running], sweep)


def selected(target):
    return {resource.detail.pid for resource in target.find(Sweep()).resources}


def shell(host, script, **options):
    (host.folder / host.agent).write_text(script)
    root = host.spawn(["sh", str(host.folder / host.agent)], stdout=subprocess.PIPE, **options)
    root.stdout.readline()
    root.stdout.close()
    return root


def is_paused(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


@pytest.fixture(params=["pidfd", "psutil"])
def backend(request, monkeypatch):
    if request.param == "psutil":
        monkeypatch.setattr(processes, "HAS_PROC", False)
        monkeypatch.setattr(processes, "HAS_PIDFD", False)
    return request.param


@pytest.mark.parametrize("workload", WORKLOADS)
def test_no_survivor_and_no_bystander_in_twenty_trials(host, workload, backend):
    bystander = host.spawn(["sleep", "300"])
    for trial in range(20 if backend == "pidfd" else 2):
        leads = {"start_new_session": True} if trial % 2 else {"process_group": 0}
        root = shell(host, WORKLOADS[workload], **leads)
        outcome = stop(target(host))
        assert (outcome.survivors, root.wait()) == ([], -signal.SIGKILL)
        assert host.alive("") == [bystander.pid]
    assert not is_paused(bystander.pid)


def test_a_root_that_shares_its_group_takes_nobody_else_with_it(host):
    bystander = host.spawn(["sleep", "300"], process_group=0)
    shell(host, "sleep 300 & echo; wait", process_group=bystander.pid)
    assert len(stop(target(host)).stopped) == 2
    assert host.alive("") == [bystander.pid]


def test_the_rest_of_a_shells_pipeline_is_not_the_agents(host):
    (host.folder / host.agent).write_text("sleep 300; :")
    host.spawn(["bash", "-c", 'set -m; sh "$AGENT" | sleep 301 & wait'], env={"AGENT": str(host.folder / host.agent)})
    eventually(lambda: host.alive("sleep 300") and host.alive("sleep 301")[1:])
    assert len(stop(target(host)).stopped) == 2
    assert len(host.alive("sleep 301")) == 2


def test_a_cgroup_catches_what_detaches_completely(host, cgroup):
    script = f"""echo $$ > {cgroup}/cgroup.procs
        for i in $(seq 260); do sleep 300 & done
        trap '' TERM; for i in $(seq 20); do sleep 300 & done
        for i in 1 2 3 4 5; do setsid -f sleep 300; done
        echo; while :; do sleep 300 & sleep 1; done"""
    bystander = host.spawn(["sleep", "300"])
    shell(host, script)
    outcome = stop(target(host, cgroup=f"/{cgroup.name}"))
    assert len(outcome.stopped) > 285
    assert (outcome.survivors, host.alive("")) == ([], [bystander.pid])


def test_a_root_must_fit_every_selector(host, cgroup):
    inside, outside = host.launch(), host.launch()
    other = host.spawn(["sleep", "300"])
    for child in (inside, other):
        (cgroup / "cgroup.procs").write_text(str(child.pid))
    stop(target(host, cgroup=cgroup, name=host.agent))
    assert set(host.alive("")) == {outside.pid, other.pid}


def test_a_name_is_exact_and_is_not_an_argument(host):
    agent = host.launch()
    host.launch(name=f"my_{host.agent}")
    reader = host.launch("import time; time.sleep(300)", host.agent, name=f"lint_{host.token}.py")
    host.spawn(["tail", "-f", str(host.folder / host.agent)])
    assert selected(target(host)) == {agent.pid}
    assert selected(target(host, match=rf"lint_{host.token}\.py \w+")) == {reader.pid}


@pytest.mark.parametrize(
    ("line", "script"),
    [
        ("python3.12 -uB -X dev -W ignore /srv/agent.py --fast", "agent.py"),
        ("python -um crew.agent other.py", "crew.agent"),
        ("python -m pylint agent.py", "pylint"),
        ("python -c print(1) agent.py", ""),
        ("node --require ./hook.js --max-old-space-size=99 agent.js", "agent.js"),
        ("deno run -A agent.ts", "agent.ts"),
        ("bash -eo pipefail agent.sh", "agent.sh"),
        ("bash -lc agent.sh", ""),
        ("java -Xmx1g -jar /opt/agent.jar", "agent.jar"),
        ("vim agent.py", ""),
    ],
)
def test_the_script_that_an_interpreter_runs(line, script):
    program, *arguments = line.split()
    assert script_of(program, arguments) == script


def test_a_pattern_that_is_slow_on_some_command_line_holds_up_nothing(host):
    agent = host.launch("import time; time.sleep(300)", "--goal")
    prompted = host.spawn([f"{host.token} {'a' * 60}!", "300"], executable="sleep")
    eventually(lambda: host.alive("aaa!"))
    found = target(host, match=rf"{host.token}(\.py --goal| (a|aa)+$)").find(Sweep())
    assert [resource.detail.pid for resource in found.resources] == [agent.pid]
    assert f"[{prompted.pid}]: match is too slow" in found.problems[0]


@pytest.mark.parametrize(
    ("line", "spared"),
    [
        ("sudo spend-watchdog resume agent", True),
        ("/opt/bin/python /opt/bin/spend-watchdog status -c agent.yaml", True),
        ("python -m spend_watchdog resume agent", True),
        ("python agent.py spend-watchdog resume", False),
        ("spend-watchdog exec -- python agent.py", False),
    ],
)
def test_match_does_not_take_the_owners_commands_for_the_agent(line, spared):
    assert is_owners_command(line.split()) == spared


def test_a_child_that_outlives_its_root_is_pursued_across_a_crash(host):
    host.configure(f"""
        sources: {{log: {{type: usage-log, path: usage.jsonl}}}}
        targets: {{workers: {{type: process, name: {host.agent}, grace: 100s}}}}
        rules: {{burst: {{sources: log, spend: 50, within: 10m, stop: workers}}}}
    """)
    root = shell(host, "sh -c \"trap '' TERM; echo; exec sleep 301\" & wait")
    host.spend(60)
    host.start()
    root.wait(30)
    eventually(lambda: b'"pursued":["' in (host.state_dir / "held.json").read_bytes())
    host.crash()
    assert host.alive("sleep 301")
    host.config.write_text(host.config.read_text().replace("100s", "0s"))
    host.start()
    eventually(lambda: not host.alive("sleep 301"))


def test_grace_lets_an_agent_save_its_work_and_then_kills_what_it_left(host):
    saved = host.folder / "saved"
    shell(host, f"trap 'sleep 0.2; touch {saved}; exit' TERM; sh -c \"trap '' TERM; echo; sleep 300\" & wait")
    assert stop(target(host, name=host.agent, grace="2s")).survivors == []
    assert saved.exists()
    assert not host.alive("")


def test_pause_is_undone_for_exactly_what_it_paused(host, backend):
    ours, theirs = host.launch(), host.launch()
    theirs.send_signal(signal.SIGSTOP)
    eventually(lambda: is_paused(theirs.pid))
    pauser, held = target(host, name=host.agent, action="pause"), []
    stop(pauser, Sweep(hold=held.extend))
    eventually(lambda: is_paused(ours.pid))
    ((resource, undo),) = held
    hold = Hold(resource.id, resource.label, "t", "process", undo)
    pauser.undo(replace(hold, undo=undo | {"start": undo["start"] - 1}))
    assert is_paused(ours.pid)
    pauser.undo(hold)
    assert (is_paused(ours.pid), is_paused(theirs.pid)) == (False, True)


@pytest.mark.skipif(not psutil.LINUX, reason="moves the boot time that psutil reads on Linux")
def test_a_pause_is_undone_although_the_boot_time_has_moved(host, backend, monkeypatch):
    agent, pauser, held = host.launch(), target(host, name=host.agent, action="pause"), []
    stop(pauser, Sweep(hold=held.extend))
    eventually(lambda: is_paused(agent.pid))
    started, booted = psutil.Process(agent.pid).create_time(), psutil.boot_time()
    monkeypatch.setattr(psutil._pslinux, "boot_time", lambda: booted + 2)
    assert psutil.Process(agent.pid).create_time() == pytest.approx(started + 2, abs=0.01)
    ((resource, undo),) = held
    assert [found.id for found in pauser.find(Sweep()).resources] == [resource.id]
    pauser.undo(Hold(resource.id, resource.label, "t", "process", undo))
    assert not is_paused(agent.pid)


def test_a_process_whose_main_thread_has_ended_is_still_killed(host):
    code = "import ctypes, threading, time; threading.Thread(target=time.sleep, args=[300]).start()\n"
    code += "print(flush=True); ctypes.CDLL(None).pthread_exit(None)"
    root = shell(host, f'{sys.executable} -c "{code}"; :')
    (child,) = psutil.Process(root.pid).children()
    eventually(lambda: child.status() == psutil.STATUS_ZOMBIE)
    assert len(stop(target(host)).stopped) == 2
    assert processes.look_up(child.pid) is None


def test_calling_itself_sshd_protects_nothing(host):
    fake = host.folder / "sshd"
    fake.write_bytes(Path("/bin/sleep").read_bytes())
    fake.chmod(0o755)
    shell(host, f"{fake} 300 & echo; wait")
    eventually(lambda: host.alive(f"{fake} 300"))
    stop(target(host))
    assert not host.alive("")


def test_the_watchdog_and_its_ancestors_are_spared(host):
    pidfile = host.folder / "pid"
    for pid, why in ((os.getpid(), "is the watchdog"), (os.getppid(), "ancestor"), (1, "part of the system")):
        pidfile.write_text(f"{pid}\n")
        found = target(host, pidfile=pidfile).find(Sweep())
        assert not found.resources
        assert why in found.notes[0] or os.geteuid() or pid == os.getppid() == 1


def test_a_pidfile_selects_only_a_process_older_than_itself(host):
    agent, pidfile = host.launch(), host.folder / "pid"
    pidfile.write_text(f"{agent.pid}\n")
    assert selected(target(host, pidfile=pidfile)) == {agent.pid}
    (host.folder / "link").symlink_to(pidfile)
    assert not selected(target(host, pidfile=host.folder / "link"))
    os.utime(pidfile, (time.time() - 600,) * 2)
    assert "started after the file was written" in target(host, pidfile=pidfile).find(Sweep()).notes[0]


@needs_root
def test_a_pidfile_cannot_name_another_users_process(host):
    victim, own = host.spawn(["sleep", "300"]), host.spawn(["sleep", "300"], user=NOBODY)
    pidfile = host.folder / "pid"
    pidfile.touch()
    os.chown(pidfile, NOBODY, NOBODY)
    for child, expected in ((victim, set()), (own, {own.pid})):
        pidfile.write_text(str(child.pid))
        assert selected(target(host, pidfile=pidfile)) == expected


@needs_root
@pytest.mark.skipif(not Path("/usr/bin/setpriv").exists(), reason="needs setpriv, to drop CAP_KILL")
def test_a_survivor_is_named_with_the_reason(host):
    agent = host.spawn([host.agent, "300"], executable="sleep", user=NOBODY)
    host.configure(f"""
        sources: {{log: {{type: usage-log, path: usage.jsonl}}}}
        targets: {{workers: {{type: process, name: {host.agent}, user: {NOBODY}}}}}
        rules: {{burst: {{sources: log, spend: 50, within: 10m, stop: workers}}}}
    """)
    host.spend(60)
    host.start(wrapper=["setpriv", "--bounding-set=-kill"])
    seen = host.until(lambda seen: seen["incidents"] and seen["incidents"][0]["targets"] == {"workers": "failed"})
    assert f"{host.agent}[{agent.pid}]: not permitted" in seen["incidents"][0]["details"][0]


def test_a_victim_that_keeps_coming_back_is_killed_each_time_with_one_warning(host, world):
    world.configure(
        "burst: {sources: api, spend: 50, within: 10m, stop: workers}",
        PARTS.replace("name: scripted", f"name: {host.agent}"),
        real=["workers"],
    )
    world.spend(60)
    levels = []
    for _ in range(6):
        agent = host.spawn([host.agent, "300"], executable="sleep")
        eventually(lambda agent=agent: world.run(1) or agent.poll())
        world.run(3)
        levels.append([alert.level for alert in world.team.alerts])
        assert world.store.state.incidents[0].stops["workers"].state == "stopped"
    assert levels == [["critical"]] * 3 + [["critical", "warning"]] * 3
    assert re.search("killed 4 processes .*, but it keeps coming back.* docker target", world.team.texts()[1])


def test_a_pause_that_something_keeps_lifting_is_no_success_but_new_agents_are(host, monkeypatch):
    pauser, held = target(host, name=host.agent, action="pause"), []

    def problems_after_a_sweep():
        sweep = Sweep(first=False, hold=held.extend, holds={resource.id: undo for resource, undo in held})
        assert stop(pauser, sweep).stopped
        return pauser.find(sweep).problems

    for _ in range(3):
        agent = host.spawn([host.agent, "300"], executable="sleep")
        assert problems_after_a_sweep() == []
    for _ in range(3):
        agent.send_signal(signal.SIGCONT)
        problems = problems_after_a_sweep()
    assert "keeps coming back" in problems[0]
    assert pauser.find(Sweep(about={"incident": "2"})).problems == []
    monkeypatch.setattr(process, "_GONE_FOR_GOOD_AFTER", 0)
    assert pauser.find(Sweep()).problems == []
