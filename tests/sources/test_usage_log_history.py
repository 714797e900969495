"""A usage log that is edited or archived, shared by writers with different clocks, or was read by the first release."""

import pytest

from spend_watchdog.core.ports import Poll
from tests.sources.test_usage_log import LOG_PARTS, Log

GROQ_KEY = "gsk_" + "hunter2" * 5 + "Z9x1"


def rule(world, text):
    world.configure(f"r: {{sources: api, {text}}}", LOG_PARTS.replace("PATH", "usage.jsonl"), real=["api"])


@pytest.mark.parametrize("key", [GROQ_KEY, "Bearer sk-" + "a" * 30])
def test_a_rule_that_names_a_secret_as_it_is_logged_still_sees_it(world, key):
    log = Log(world)
    rule(world, f"spend: 99, within: 1h, where: {{key: {key}}}")
    log.write(log.line(1, key=key), log.line(2, key=key.replace("a", "b").replace("2", "3")))
    assert log.total() == 1


def test_a_rule_that_names_a_mask_sees_every_key_that_ends_alike(world):
    log = Log(world)
    rule(world, "spend: 99, within: 1h, where: {key: sk-...Z9x1}")
    log.write(*(log.line(1, key=f"sk-{letter * 40}Z9x1") for letter in "ab"))
    assert log.total() == 2


def test_a_secret_that_the_first_release_stored_keeps_its_label_and_a_new_one_is_masked(world):
    log = Log(world)
    log.write(log.line(1, key=GROQ_KEY), log.line(1, key=(openai := "sk-" + "a" * 30)))
    source = world.config.sources["api"].build(world.config)
    memo = source.read(Poll(world.now, 0, {})).memo
    as_released = {name: value for name, value in memo.items() if name.startswith("file ")}
    log.write(*(log.line(1, key=key) for key in (GROQ_KEY, openai, GROQ_KEY + "new1")))
    charges = source.read(Poll(world.now, 0, as_released)).charges
    assert [dict(charge.labels)["key"] for charge in charges] == [GROQ_KEY, "sk-...aaaa", "gsk_...new1"]


@pytest.mark.parametrize("deleted", [[3], [0, 3], [3, 7], [0, 7]], ids=str)
@pytest.mark.parametrize("how", ["in place", "as a new file", "seen half written"])
def test_deleting_lines_doubles_nothing(world, how, deleted):
    log = Log(world, "*.jsonl")
    lines = [log.line(2**n) for n in range(8)]
    log.write(*lines)
    assert log.total() == 255
    kept = [line for number, line in enumerate(lines) if number not in deleted]
    if how == "as a new file":
        log.write(*kept, path=log.beside("tmp"))
        log.beside("tmp").rename(log.path)
    else:
        log.path.write_bytes(b"".join(kept[:5]))
        if how == "seen half written":
            assert log.total() == 255
        log.write(*kept[5:])
    assert log.total() == 255
    log.write(1000)
    assert log.total() == 1255


def test_an_edit_does_not_double_a_last_line_that_has_no_newline(world):
    log = Log(world)
    lines = [log.line(1), log.line(2), log.line(4), log.line(8).strip()]
    log.write(*lines)
    assert log.total() == 15
    log.path.write_bytes(b"".join(lines[:1] + lines[2:]))
    assert log.total() == 15


@pytest.mark.parametrize("archive", ["a.jsonl", "usage-archive.jsonl"])
@pytest.mark.parametrize("way", ["emptied", "emptied a poll later", "trimmed", "removed"])
def test_lines_that_are_appended_to_an_archive_count_once(world, archive, way):
    log, written = Log(world, "*.jsonl"), 0
    for _ in range(4):
        log.write(1, 2, 4)
        assert log.total() == written + 7
        log.write(8)  # It has not been read when it is moved.
        written += 15
        lines = log.path.read_bytes().splitlines(keepends=True)
        moved = len(lines) - 2 * (way == "trimmed")
        log.write(*lines[:moved], path=log.beside(archive))
        if way == "emptied a poll later":
            assert log.total() == written
        if way == "removed":
            log.path.unlink()
        log.path.write_bytes(b"".join(lines[moved:]))
        world.run(3)
        assert log.total() == written


def test_a_worker_that_joins_another_in_writing_identical_lines_counts(world):
    log = Log(world, "*.jsonl")
    log.write(1)
    for _ in range(3):
        log.write(line := log.line(2))
        log.write(line, path=log.beside("second.jsonl"))
        log.total()
    assert log.total() == 13


@pytest.mark.parametrize("last", ["ahead", "honest"])
@pytest.mark.parametrize("lead", [1800, 10**7])
def test_two_writers_whose_clocks_differ_are_each_counted_when_they_wrote(world, last, lead):
    """Each spends $1 every 20 s, for three hours before the log is first read."""
    log = Log(world)
    rule(world, "spend: 70, within: 10m")
    leads = (0, lead) if last == "ahead" else (lead, 0)
    log.write(*(log.line(1, time=world.now - 20 * n + ahead) for n in range(540)[::-1] for ahead in leads))
    assert (log.total(), world.incidents()) == (pytest.approx(60, abs=2), [])
    log.write(*(log.line(0 if ahead else 20, time=world.now + ahead) for ahead in leads))
    log.total()
    assert len(world.incidents()) == 1
