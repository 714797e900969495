import json
import os
import random
import shutil
import time
import tracemalloc

import pytest

from tests.support.world import PARTS

LOG_PARTS = PARTS.replace("openai, admin_key: scripted, every: 10s, lag: 15m", "usage-log, path: 'PATH'")
PRICES = 'prices: {"*": {input: 10, output: 30}, pinned: {input: 3, output: 15, cache_read: 0.30}}'


class Log:
    def __init__(self, world, pattern="usage.jsonl"):
        self.world = world
        self.path = world.folder / "usage.jsonl"
        self.path.touch()
        self._lines = 0
        parts = LOG_PARTS.replace("PATH", pattern) + PRICES
        world.configure("r: {sources: api, spend: 1000000, within: 1h}", parts, real=["api"])

    def line(self, usd=None, **fields):
        self._lines += 1
        record = {"time": self.world.now - 1 + self._lines / 1e6, "usd": usd, **fields}
        return json.dumps(record).encode() + b"\n"

    def write(self, *chunks, path=None):
        with open(path or self.path, "ab") as file:
            file.writelines(chunk if isinstance(chunk, bytes) else self.line(chunk) for chunk in chunks)

    def total(self):
        self.world.run(1)
        return self.world.rule()[1]

    def beside(self, name):
        return self.path.with_name(name)


@pytest.fixture(params=["usage.jsonl", "usage*"])
def log(world, request):
    return Log(world, request.param)


@pytest.fixture
def plain(world):
    return Log(world)


def test_lines_count_once_across_polls_and_restarts(log, world):
    log.write(1, 2)
    assert log.total() == 3
    world.restart()
    log.write(4)
    assert log.total() == 7


def test_identical_lines_are_separate_calls(plain):
    plain.write(plain.line(1) * 3)
    assert plain.total() == 3


def test_workers_that_write_identical_files_each_count(world):
    log = Log(world, "*.jsonl")
    lines = log.line(1) + log.line(2)
    for name in ("worker.jsonl", "worker2.jsonl", "worker3.jsonl"):
        log.write(lines, path=log.beside(name))
    assert log.total() == 9


def test_lines_that_share_an_id_are_one_call(plain):
    plain.write(plain.line(1, id="a"), plain.line(2, id="a"))
    assert plain.total() == 2
    plain.write(plain.line(3, id="a"), plain.line(1, id=7))
    assert plain.total() == 4


def test_a_torn_last_line_waits_for_its_end(plain, world):
    line = plain.line(5)
    plain.write(1, line[:20])
    assert plain.total() == 1
    world.restart()
    plain.write(line[20:-1])
    assert plain.total() == 6
    plain.write(b"\n", 2)
    assert plain.total() == 8
    assert not world.team.alerts


def test_rotation_by_renaming_loses_and_doubles_nothing(log, world):
    log.write(1, 2)
    assert log.total() == 3
    log.write(4)
    log.path.rename(log.beside("usage.jsonl.1"))
    log.write(8)
    world.restart()
    assert log.total() == 15
    log.write(16, path=log.beside("usage.jsonl.1"))
    assert log.total() == 31


def test_rotation_in_the_middle_of_identical_lines(log):
    line = log.line(1)
    log.write(line * 3)
    assert log.total() == 3
    log.path.rename(log.beside("usage.jsonl.1"))
    log.write(line * 3)
    assert log.total() == 6


@pytest.mark.parametrize("poll_between", [False, True])
def test_copy_and_truncate_loses_and_doubles_nothing(log, poll_between):
    log.write(1, 2)
    assert log.total() == 3
    log.write(4)
    shutil.copy(log.path, log.beside("usage.jsonl.1"))
    if poll_between:
        assert log.total() == 7
    os.truncate(log.path, 0)
    log.write(8, 16, 32, 64)
    assert log.total() == 127


@pytest.mark.parametrize("copy", ["old/usage.jsonl", "2026-03-10-usage.jsonl"])
@pytest.mark.parametrize("poll_between", [False, True])
def test_copy_and_truncate_under_any_name_doubles_nothing(world, copy, poll_between):
    log = Log(world, "**/*.jsonl")
    (world.folder / "old").mkdir()
    log.write(1, 2)
    assert log.total() == 3
    log.write(4)
    shutil.copy(log.path, world.folder / copy)
    if poll_between:
        assert log.total() == 7
    os.truncate(log.path, 0)
    log.write(8)
    world.run(5)
    assert log.total() == 15


def test_pointing_the_config_at_a_copy_doubles_nothing(world):
    log = Log(world)
    log.write(1, 2)
    assert log.total() == 3
    shutil.copy(log.path, log.beside("moved.jsonl"))
    Log(world, "moved.jsonl").write(4, path=log.beside("moved.jsonl"))
    world.run(5)
    assert log.total() == 7


def test_a_later_worker_that_writes_an_identical_file_counts_after_a_moment(world):
    log = Log(world, "*.jsonl")
    log.write(1, 2)
    assert log.total() == 3
    shutil.copy(log.path, log.beside("worker2.jsonl"))
    world.run(2)
    assert log.total() == 6


def test_a_file_that_is_trimmed_edited_or_rewritten_doubles_nothing(log):
    lines = [log.line(1), b"oops\n", log.line(2), log.line(4)]
    log.write(*lines)
    assert log.total() == 7
    log.path.rename(log.beside("old~"))
    log.write(lines[0], *lines[2:])
    assert log.total() == 7
    log.path.write_bytes(lines[3] + log.line(8))
    assert log.total() == 15
    whole = log.path.read_bytes()
    log.path.write_bytes(b"")
    assert log.total() == 15
    log.path.write_bytes(whole + log.line(16))
    assert log.total() == 31


def test_a_log_that_is_trimmed_and_later_copied_and_truncated_doubles_nothing(log):
    lines = [log.line(1) for _ in range(40)]
    log.write(*lines)
    assert log.total() == 40
    log.path.write_bytes(b"".join(lines[4:]))
    assert log.total() == 40
    shutil.copy(log.path, log.beside("usage.jsonl.1"))
    os.truncate(log.path, 0)
    assert log.total() == 40


@pytest.mark.parametrize("seed", range(10))
def test_any_sequence_of_file_operations_counts_each_line_once(log, world, seed):
    dice, written, story = random.Random(seed), 0, []

    def write():
        nonlocal written
        written += (usd := dice.randint(1, 99))
        log.write(usd)

    for step in range(50):
        story.append(dice.choice(["write"] * 4 + ["poll", "restart", "rename", "copy", "copytruncate", "trim", "save"]))
        action, old = story[-1], log.beside(f"usage.jsonl.{step}")
        if action == "write":
            write()
            continue
        if action == "restart":
            world.restart()
            continue
        # A file that comes and goes between two polls is beyond any reader.
        assert log.total() == written, " ".join(story)
        lines = log.path.read_bytes().splitlines(keepends=True)
        if action == "poll" or not lines:
            continue
        if dice.random() < 0.5:
            write()  # It has not been read when the operation comes.
        kept = log.path.read_bytes().splitlines(keepends=True)[dice.randrange(len(lines)) :]
        if action == "trim":
            log.path.write_bytes(b"".join(kept))
        elif action == "save":
            log.write(*kept, path=log.beside("tmp"))
            log.beside("tmp").rename(log.path)
        else:
            (os.rename if action == "rename" else shutil.copy)(log.path, old)
            if action != "copy":
                log.path.write_bytes(b"")
    assert log.total() == written, " ".join(story)


@pytest.mark.parametrize(
    ("line", "why"),
    [
        (b"{not json", "not JSON"),
        (b"[1]", "not a JSON object"),
        (b"[" * 100_000, "not JSON"),
        (b'{"usd": 1}', "has no time"),
        (b'{"time": "yesterday", "usd": 1}', "time is neither"),
        (b'{"time": 12.5, "usd": 1}', "time is before 2001"),
        (b'{"time": 1773144000, "usd": -1}', "usd is negative"),
        (b'{"time": 1773144000, "usd": NaN}', "usd is not a number"),
        (b'{"time": 1773144000, "usd": true}', "usd is not a number"),
        (b'{"time": 1773144000, "usd": "12,50"}', "usd is not a number"),
        (b'{"time": 1773144000, "usd": 1e400}', "usd is impossibly large"),
        (b'{"time": 1773144000, "model": "gpt-4o"}', "needs usd, or model with"),
        (b'{"time": 1773144000, "usd": 1, "key": "\xff"}', "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_skipped_counted_and_reported_with_its_place(plain, world, line, why):
    plain.write(1, line + b"\n", 2)
    assert plain.total() == 3
    plain.write(line + b"\n")
    plain.total()
    (warning,) = [text for text in world.status()["warnings"] if "bad line" in text]
    assert f"skipped 2 bad lines: {plain.path}:2: {why}" in warning
    assert f"{plain.path}:4: {why}" in warning
    assert len(world.team.alerts) == 1


def test_a_log_that_turns_to_bad_lines_is_blindness_until_a_good_one(plain, world):
    plain.write(1, b'{"time": 1773144000, "cost": 5}\n' * 50)
    plain.total()
    world.restart()
    world.run(301, tick=60)
    assert world.rule() == ("blind", 1)
    assert "needs usd" in world.status()["sources"]["api"]["error"]
    plain.write(2)
    assert (plain.total(), world.rule()[0]) == (3, "ok")


@pytest.mark.parametrize("ending", [b"", b"\r"])
def test_a_writer_that_forgets_the_newline_is_told_so(plain, world, ending):
    plain.write(plain.line(1).replace(b"\n", ending) * 2)
    plain.total()
    assert "usage.jsonl:1: several objects on one line" in world.team.texts()[0]


def test_a_line_over_16_mb_is_skipped_without_being_held(plain, world):
    plain.write(1, *[b"x" * 2**20] * 40, b"\n", plain.line(2, note="y" * 2**21), b"?\n")
    tracemalloc.start()
    assert plain.total() == 3
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * 2**20
    assert f"{plain.path}:2: longer than 16 MB; {plain.path}:4: not JSON" in world.status()["warnings"][-1]


def test_a_file_as_windows_saves_it(plain, world):
    plain.write(b"\xef\xbb\xbf", (plain.line(1) + b"\n" + plain.line("2.50")).replace(b"\n", b"\r\n"))
    assert plain.total() == 3.5
    assert not world.team.alerts


@pytest.mark.parametrize(
    "when", ["2026-03-10T11:59:00Z", "2026-03-10 13:59:00.123456789+02:00", 1773143940, "1773143940", 1773143940000]
)
def test_times_as_programs_write_them(plain, when):
    plain.write(plain.line(1, time=when), plain.line(50, time="2026-03-10T10:00:00Z"))
    assert plain.total() == 1


def test_a_call_dated_in_the_future_counts_now_and_not_for_ever(plain, world):
    plain.write(plain.line(5, time=world.now + 10**7))
    assert plain.total() == 5
    assert "in the future" in world.team.texts()[0]
    world.skip_to("14:00")
    assert plain.total() == 0


def test_tokens_are_priced_with_cached_ones_included(plain):
    tokens = {"input_tokens": 1_000_000, "cache_read_tokens": 900_000, "output_tokens": 100_000}
    plain.write(plain.line(model="pinned", **tokens))
    assert plain.total() == 2.07


@pytest.mark.parametrize(
    ("model", "usd"), [("claude-sonnet-4-5", 0.3), ("openai/gpt-5.4", 0.25), ("text-embedding-3-small", 0.002)]
)
def test_a_model_is_known_by_its_name_alone(plain, model, usd):
    plain.write(plain.line(model=model, input_tokens=100_000))
    assert plain.total() == usd


def test_an_unknown_model_logged_at_zero_gets_the_fallback_price_and_one_warning(plain, world):
    for _ in range(30):
        plain.write(plain.line(0, model="mystery-9", input_tokens=100_000, output_tokens=0))
        plain.total()
    assert plain.total() == 30
    (warning,) = world.team.texts()
    assert "mystery-9" in warning
    assert "estimate" in warning


def test_a_missing_file_is_blindness_and_not_zero(plain, world):
    plain.path.unlink()
    world.run(301)
    assert world.rule()[0] == "blind"
    assert f"no file matches {plain.path}" in world.status()["sources"]["api"]["error"]


def test_a_log_that_cannot_be_understood_is_blindness_and_not_zero(plain, world):
    plain.write(b'{"timestamp": 1773144000, "usd": 600}\n' * 2)
    world.run(302)
    assert world.rule()[0] == "blind"
    assert "usage.jsonl:2: has no time" in world.status()["sources"]["api"]["error"]
    plain.write(1)
    world.run(10)
    assert world.rule() == ("ok", 1)


def test_counts_under_a_providers_own_names_are_not_lost_in_silence(plain, world):
    plain.write(plain.line(model="pinned", prompt_tokens=10**6, completion_tokens=10**6, cache_read_input_tokens=9))
    assert plain.total() == 18
    assert "cache_read_input_tokens is not counted" in world.team.texts()[0]


@pytest.mark.parametrize(
    ("start", "shown"),
    [
        ("sk-proj-", "sk-...Z9x1"),
        ("Bearer sk-", "sk-...Z9x1"),
        ("Authorization: bearer ", "...Z9x1"),
        ("AIza", "AIza...Z9x1"),
        ("gsk_", "gsk_...Z9x1"),
        ("xai-", "xai-...Z9x1"),
    ],
)
def test_a_key_logged_in_place_of_its_id_is_not_kept(plain, world, start, shown):
    plain.write(plain.line(10**6, key=start + "hunter2" * 5 + "Z9x1"))
    plain.total()
    assert f"Top key {shown}" in world.team.texts()[0]
    assert not any(b"hunter2" in file.read_bytes() for file in world.config.state_dir.iterdir() if file.is_file())


@pytest.mark.parametrize("key", ["xai-research-team-production", "key_" + "a1" * 12, "Basic plan"])
def test_a_keys_name_or_id_is_kept_whole(plain, world, key):
    plain.write(plain.line(10**6, key=key))
    plain.total()
    assert f"Top key {key}" in world.team.texts()[0]


def test_two_keys_that_end_alike_are_kept_apart(plain, world):
    parts = LOG_PARTS.replace("PATH", "usage.jsonl")
    world.configure("r: {sources: api, spend: 10, within: 1h, each: key}", parts, real=["api"])
    first, second = (f"sk-{delivery * 40}Z9x1" for delivery in "ab")
    plain.write(plain.line(6, key=first), plain.line(7, key=second))
    assert (plain.total(), world.incidents()) == (7, [])
    world.restart()
    plain.write(plain.line(1, key=second), plain.line(3, key=f"Bearer {first}"))
    assert (plain.total(), world.incidents()) == (9, [])


@pytest.mark.parametrize("lines", [300, 6000], ids=["in one reading", "in several"])
def test_the_first_read_of_a_log_whose_clock_runs_two_hours_ahead_warns_and_piles_nothing_up(plain, world, lines):
    plain.write(*(plain.line(500 / lines, time=world.now + 3600 * (2 - 5 * n / lines)) for n in range(lines)[::-1]))
    before = plain.total()
    assert before == pytest.approx(100, abs=3)
    assert "in the future" in world.team.texts()[0]
    plain.write(plain.line(50, time=world.now + 7200))
    assert plain.total() == pytest.approx(before + 50, abs=2)


def test_a_writer_whose_clock_is_ahead_hides_no_live_line_of_another(plain, world):
    plain.write(1)
    plain.total()
    plain.write(2, plain.line(4, time=world.now + 7200))
    assert plain.total() == 7


def test_live_lines_dated_hours_ago_with_no_zone_get_a_warning(plain, world):
    plain.write(plain.line(500, time=time.strftime("%FT%T", time.localtime(world.now - 8 * 3600))))
    assert plain.total() == 0
    assert "new lines are dated 8h ago" in world.team.texts()[0]


def test_old_lines_in_a_file_that_was_written_back_then_get_no_warning(plain, world):
    plain.write(1)
    plain.total()
    plain.write(plain.line(2, time=world.now + 5))
    os.utime(plain.path, (world.now + 5, world.now + 5))
    world.restart(down_for=3000)
    assert (plain.total(), world.team.alerts) == (3, [])


def test_a_loop_of_links_under_a_glob_is_read_once(world):
    log = Log(world, "**/*.jsonl")
    (world.folder / "deep/er").mkdir(parents=True)
    for name in "abc":
        (world.folder / "deep" / name).symlink_to(world.folder)
    log.write(1)
    log.write(2, path=world.folder / "deep/er/more.jsonl")
    assert log.total() == 3


def test_a_line_with_a_trillion_tokens_is_skipped_and_the_rest_is_read(plain, world):
    plain.write(1, plain.line(model="o1-pro", input_tokens=10**12, output_tokens=10**12), 2)
    assert plain.total() == 3
    assert "usage.jsonl:2: input_tokens is impossibly large" in world.team.texts()[0]


@pytest.mark.parametrize("name", ["total_tokens", "audio_tokens", "thoughtsTokenCount", "iterations"])
def test_counts_that_are_not_understood_are_announced_unless_the_cost_is_given(plain, world, name):
    plain.write(plain.line(1, **{name: 2_000_000}))
    assert (plain.total(), world.team.alerts) == (1, [])
    plain.write(plain.line(model="pinned", input_tokens=10**6, max_tokens=9, **{name: 2_000_000}))
    assert plain.total() == 4
    assert f"usage.jsonl:2: {name} is " in world.team.texts()[0]


def test_a_long_backlog_is_read_in_parts(plain):
    plain.write(*[1] * 12_000)
    assert plain.total() == 12_000
