"""The stored ledger, through revisions, restarts, roll-ups and versions."""

import random
import sqlite3

import pytest

from spend_watchdog.core.errors import Failure
from spend_watchdog.store import database
from spend_watchdog.store.store import Store
from tests.support.world import PARTS

DAY = 86400
RULES = """
month: {sources: api, spend: 1000000, per: month}
week: {sources: api, spend: 1000000, within: 7d, each: key}
burst: {sources: api, spend: 1000000, within: 10m}
"""
SLOW = PARTS.replace("every: 10s", "every: 1h")


def rows(world, table="charges"):
    return world.store.db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


@pytest.mark.parametrize("seed", range(10))
def test_no_order_of_revisions_and_restarts_changes_a_total(world, seed):
    dice = random.Random(seed)
    world.configure(RULES)
    for _ in range(40):
        end = world.now - dice.randrange(3600)
        id, key = str(dice.randrange(15)), dice.choice("ab")
        world.spend(dice.randrange(100), at=end - dice.choice([0, 60, 7200]), until=end, id=id, key=key)
        world.run()
        assert world.rule("month")[1] == sum(charge.usd for charge in world.api.charges.values()) / 1e6
        if dice.random() < 0.3:
            before = world.status()["rules"]
            world.restart()
            assert world.status()["rules"] == before


def test_old_charges_are_rolled_up_and_reading_them_again_adds_nothing(world):
    world.configure(RULES, SLOW)
    for call in range(6000):
        world.spend("0.01", at=world.now - 2 * DAY + call, key="ab"[call % 2])
    world.run(2 * 3600, tick=600)
    assert rows(world) == 14
    world.spend(1, at=world.now - 3 * DAY, key="a")
    world.restart()
    assert (world.rule("month")[1], world.rule("week")[1]) == (61, 31)


def test_a_roll_up_keeps_a_resume_in_its_place(world):
    world.configure("r: {sources: api, spend: 50, per: month, stop: workers}", SLOW)
    world.spend(60)
    world.restart(down_for=60)
    world.resume("r", allow="40")
    world.spend(7, at=world.now + 1)
    world.restart(down_for=3 * DAY)
    world.run(120)
    world.restart()
    assert rows(world, "rolled") == 2
    assert world.rule() == ("ok", 7)


def test_the_file_stays_bounded(world):
    world.configure(RULES, SLOW)
    sizes = []
    for _ in range(45):
        world.api.charges.clear()
        for call in range(200):
            world.spend(1, at=world.now + call * 300)
        world.restart(down_for=20 * DAY)
        world.run(120, tick=60)
        sizes.append(rows(world) + rows(world, "rolled"))
    assert max(sizes[30:]) <= max(sizes[:30]) < 1000


def test_a_newer_versions_file_is_refused_untouched(tmp_path):
    db = sqlite3.connect(tmp_path / database.FILE)
    db.executescript("CREATE TABLE future (x); PRAGMA user_version = 999")
    db.close()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for writable in (True, False):
        with pytest.raises(Failure, match="written by a newer spend-watchdog"):
            Store.open(tmp_path, writable=writable)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_migration_keeps_what_was_stored_and_a_failed_one_changes_nothing(world, monkeypatch):
    world.configure(RULES)
    world.spend(5)
    world.run()
    world.api.charges.clear()
    released = database.MIGRATIONS
    monkeypatch.setattr(database, "MIGRATIONS", [*released, "CREATE TABLE added (x); SELECT no_such_column"])
    with pytest.raises(Failure):
        world.restart()
    monkeypatch.setattr(database, "MIGRATIONS", [*released, "CREATE TABLE added (x)"])
    world.restart()
    assert (world.rule("month")[1], rows(world, "added")) == (5, 0)
