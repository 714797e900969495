"""A rule's own `mode`."""

from tests.support.world import PARTS

TRIAL = "trial: {sources: api, spend: 10, within: 10m, stop: workers, mode: dry-run}"
BURST = "burst: {sources: api, spend: 50, within: 10m, stop: workers}"


def targets(world):
    return {incident["rule"]: incident["targets"]["workers"] for incident in world.incidents()}


def test_a_rule_in_dry_run_stops_nothing_and_holds_nothing_of_a_target_that_it_shares(world):
    world.configure(f"{TRIAL}\n{BURST}")
    world.spend(20)
    world.run()
    assert (world.workers.up, targets(world)) == ({"w1": True}, {"trial": "dry-run"})
    assert "(dry-run): trial tripped" in world.team.texts()[0]
    world.spend(40)
    world.run()
    assert (world.workers.up, targets(world)) == ({"w1": False}, {"trial": "dry-run", "burst": "stopped"})
    assert "dry-run" not in world.team.texts()[1]
    world.resume("burst")
    world.run(60)
    assert world.workers.up == {"w1": True}


def test_a_rehearsal_that_shares_an_alert_with_a_real_stop_is_marked_and_comes_last(world):
    world.configure(f"{TRIAL}\n{BURST}")
    world.spend(60)
    world.run()
    (alert,) = world.team.alerts
    assert alert.headlines == (
        "burst tripped: $60.00 of $50.00 in 10m",
        "trial tripped: $60.00 of $10.00 in 10m (dry-run)",
    )
    assert alert.brief[0] == "workers: stopped 1 worker."


def test_taking_the_mode_away_judges_the_rule_afresh(world):
    world.configure(TRIAL)
    world.spend(20)
    world.run()
    world.restart()
    assert [incident["id"] for incident in world.incidents()] == [1]
    world.configure(TRIAL.replace(", mode: dry-run", ""))
    assert (world.workers.up, targets(world)) == ({"w1": False}, {"trial": "stopped"})


def test_no_rule_enforces_while_the_file_says_dry_run(world):
    world.configure(TRIAL.replace("dry-run", "enforce"), PARTS + "mode: dry-run")
    world.spend(20)
    world.run()
    assert (world.workers.up, targets(world)) == ({"w1": True}, {"trial": "dry-run"})
    assert "stops nothing while the file says" in world.status()["warnings"][0]
