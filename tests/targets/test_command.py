"""`type: command`, with real programs under the real engine."""

import json
import os
import sys

import psutil
import pytest

from spend_watchdog.config.document import ConfigError
from spend_watchdog.core.ports import Sweep
from spend_watchdog.host.threads import in_parallel
from tests.support.host import eventually
from tests.support.world import PARTS

RULE = "burst: {sources: api, spend: 5, within: 10m, stop: hook}"


def configure(world, name="hook", top="", rules=RULE, **settings):
    parts = f"""{top}
sources:
  api: {{type: openai, admin_key: scripted, every: 10s}}
alerts:
  team: {{type: slack, webhook_url: "http://127.0.0.1:1/scripted"}}
targets:
  {name}: {json.dumps({"type": "command", **settings})}
"""
    world.configure(rules.replace("hook", name), parts, real=[name])


def sh(script, *arguments):
    return ["sh", "-c", script, "sh", *arguments]


def trip(world):
    world.spend(6)
    world.run()
    return world.incidents()[0]["targets"]["hook"]


def lines(world, name="ran"):
    return (world.folder / name).read_text().splitlines()


def test_it_runs_once_in_an_incident_also_across_a_restart(world):
    configure(world, run=sh("echo stop >>ran"), undo=sh("echo undo >>ran"))
    assert trip(world) == "stopped"
    world.restart()
    world.run(60)
    assert lines(world) == ["stop"]

    assert "Restored: what sh stopped." in world.resume("burst")
    world.run()
    trip(world)
    assert lines(world) == ["stop", "undo", "stop"]


def test_it_is_retried_until_it_succeeds_and_its_complaint_is_passed_on(world):
    configure(world, run=sh("echo try >>ran; echo noise >&2; echo 'no such container' >&2; test -e mended"))
    assert trip(world) == "failed"
    assert "NOT STOPPED, hook: sh ended with status 1: no such container" in world.team.texts("critical")[0]

    (world.folder / "mended").touch()
    world.run()
    tries = len(lines(world))
    world.run(60)
    assert world.incidents()[0]["targets"] == {"hook": "stopped"}
    assert len(lines(world)) == tries > 1


def test_with_repeat_it_runs_at_every_sweep_and_only_a_failure_is_news(world):
    configure(world, run=sh("echo stop >>ran; test ! -e broken"), undo=sh("echo undo >>ran"), repeat=True, every="5s")
    trip(world)
    before, alerts = len(lines(world)), len(world.team.alerts)
    world.run(20)
    assert (len(lines(world)) - before, len(world.team.alerts)) == (4, alerts)
    assert world.engine.context.state.incidents[0].stops["hook"].summary == "ran 1 command"

    (world.folder / "broken").touch()
    world.run()
    assert world.incidents()[0]["targets"] == {"hook": "failed"}
    world.resume("burst")
    world.run()
    assert lines(world)[-2:] == ["stop", "undo"]


@pytest.mark.parametrize(
    ("undo", "after_one", "after_both"),
    [
        (sh('echo "$SPEND_WATCHDOG_VALUE" >>undone'), ["a"], ["a", "b c"]),
        (["sh", "undo.sh"], ["a"], ["a", "b c"]),
        (sh("echo everything >>undone"), [], ["everything"]),
    ],
)
def test_under_each_it_runs_for_each_value_and_no_undo_lifts_another_values_stop(world, undo, after_one, after_both):
    (world.folder / "undo.sh").write_text('echo "$SPEND_WATCHDOG_VALUE" >>undone')
    (world.folder / "undone").touch()
    run = sh('echo "$SPEND_WATCHDOG_VALUE" >>ran')
    configure(world, rules=RULE.replace("stop:", "each: key, stop:"), run=run, undo=undo)
    for key in ("a", "b c"):
        world.spend(6, key=key)
    world.run(20)
    assert sorted(lines(world)) == ["a", "b c"]

    world.resume("burst", value="a")
    assert lines(world, "undone") == after_one
    world.resume("burst")
    assert lines(world, "undone") == after_both


@pytest.mark.parametrize(
    "script",
    [
        "mkdir busy && sleep 0.1 && rmdir busy",
        'touch "$SPEND_WATCHDOG_VALUE"; until test -e a -a -e b; do sleep 0.01; done',
    ],
    ids=["never overlaps itself", "waits for no other value"],
)
def test_values_that_trip_together_take_turns_unless_run_mentions_the_value(world, script):
    configure(world, run=sh(script))
    target = world.engine.enforcer.targets["hook"]
    resources = target.find(Sweep()).resources
    outcomes = in_parallel("ab", lambda value: target.stop(resources, Sweep(each="key", only=value)))
    assert [outcome.survivors for outcome in outcomes.values()] == [[], []]


def test_past_its_deadline_it_is_killed_with_its_children(world):
    configure(world, run=sh("sleep 60 & echo $! >child; yes >&2"), timeout="1s")
    target = world.engine.enforcer.targets["hook"]

    outcome = target.stop(target.find(Sweep()).resources, Sweep())

    assert outcome.survivors == ["sh did not finish within 1s: y"]
    child = int(lines(world, "child")[0])
    eventually(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie")


def test_a_child_that_it_leaves_behind_is_not_waited_for(world):
    configure(world, run=sh("sleep 60 & echo $! >child"))
    state = trip(world)
    psutil.Process(int(lines(world, "child")[0])).kill()
    assert state == "stopped"


def test_arguments_and_the_agents_words_stay_text(world):
    words = ["$(touch pwned)", "; touch pwned", "", " a b ", "*", "050"]
    dump = "import json, os, sys; json.dump([sys.argv[1:], os.environ['SPEND_WATCHDOG_HEADLINE']], open('ran', 'w'))"
    configure(world, rules=RULE.replace("stop:", "each: key, stop:"), run=[sys.executable, "-c", dump, *words])
    world.spend(6, key="`touch pwned`\0")
    world.run()

    arguments, headline = json.loads(lines(world)[0])
    assert arguments == words
    assert "`touch pwned`" in headline
    assert not (world.folder / "pwned").exists()


def test_a_dry_run_runs_nothing(world):
    configure(world, top="mode: dry-run", run=sh("touch ran"))
    assert trip(world) == "dry-run"
    assert not (world.folder / "ran").exists()


def test_a_missing_program_fails_and_is_owed_no_undo(world):
    configure(world, run="./absent.sh", undo=sh("touch ran"))
    assert trip(world) == "failed"
    assert "absent.sh is not found" in world.team.texts("critical")[0]
    world.resume("burst")
    assert not (world.folder / "ran").exists()


def test_undo_outlives_a_rename_and_no_secret_is_stored_or_told(world, monkeypatch):
    monkeypatch.setenv("HOOK_TOKEN", "t0ken-of-the-hook")
    configure(
        world, run=sh('echo "refused $1" >&2; false', "${HOOK_TOKEN}"), undo=sh('echo "$1" >ran', "-${HOOK_TOKEN}")
    )
    trip(world)
    assert "refused ${HOOK_TOKEN}" in world.team.texts("critical")[0]
    assert not any(b"t0ken" in file.read_bytes() for file in world.config.state_dir.iterdir())

    configure(world, name="renamed", run="true")
    world.resume("burst")
    assert lines(world) == ["-t0ken-of-the-hook"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_does_not_run_what_the_services_user_recorded(world):
    configure(world, run="true", undo=sh("touch ran"))
    trip(world)
    configure(world, name="renamed", run="true")
    os.chown(world.config.state_dir, 65534, 65534)

    assert "NOT restored: what true stopped: root does not run" in world.resume("burst")
    assert not (world.folder / "ran").exists()


def test_an_undo_that_fails_is_told_and_can_be_mended(world):
    configure(world, run="true", undo="false")
    trip(world)
    assert "NOT restored: what true stopped: false ended with status 1" in world.resume("burst")

    configure(world, run="true", undo=sh("touch ran"))
    assert (world.folder / "ran").exists()
    assert not world.engine.context.state.holds


def test_a_target_that_is_pointed_elsewhere_in_an_incident_undoes_what_it_really_stopped(world):
    configure(world, run=sh("echo stop a >>ran"), undo=sh("echo start a >>ran"))
    trip(world)
    configure(world, run=sh("echo stop b >>ran"), undo=sh("echo start b >>ran"))
    world.resume("burst")
    assert lines(world) == ["stop a", "start a"]


def test_a_mistake_in_both_run_and_undo_can_be_mended(world):
    configure(world, run=sh("echo stop >>$1", "/no/such"), undo=sh("echo start >>$1", "/no/such"))
    assert trip(world) == "failed"
    configure(world, run=sh("echo stop >>$1", "ran"), undo=sh("echo start >>$1", "ran"))
    assert "NOT restored" not in world.resume("burst")
    assert lines(world) == ["stop", "start", "start"]


def test_a_command_that_takes_the_name_of_a_stopped_target_is_run(world):
    world.configure(RULE, PARTS.replace("workers", "hook"))
    assert trip(world) == "stopped"
    configure(world, run=sh("echo stop >>ran"))
    assert lines(world) == ["stop"]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"run": "docker kill agent"}, "never given to a shell"),
        ({"run": "true", "undo": ["docker start agent"]}, "undo: is never given to a shell"),
        ({"run": []}, "needs at least one"),
        ({"run": [""]}, "empty program"),
        ({"run": ["echo", ["a"]]}, "single value"),
        ({"run": ["echo", "a\0"]}, "NUL"),
        ({"run": "true", "timeout": "1h"}, "over the longest"),
    ],
)
def test_what_is_not_an_argument_list_is_refused(world, settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        configure(world, **settings)
