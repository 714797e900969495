"""Tells the steps that a Codex fork or sub-agent copied from its parent from those that it took itself.

The copies may carry new times, and nothing marks where they end. They are always a prefix, though:
after a fork's first step of its own, all are its own.
"""

import re
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field

from spend_watchdog.core.ports import Poll
from spend_watchdog.sources.base.log_files import LogTree
from spend_watchdog.sources.base.log_source import State, parse, text_at
from spend_watchdog.sources.base.skimming import Bookmark, Marked
from spend_watchdog.sources.codex_steps import MARKER, Step, step_in

# A replay is written in one go, while a model takes seconds to answer.
_GAP = 1
_LONGEST = 30
_HISTORIES_KEPT = 8
_AS_CODEX_NAMES = re.compile(r"-[0-9a-f-]{36}\.jsonl$")  # After the id of the session.

Steps = dict[str, float]  # By its mark, when each was first logged. In order.


@dataclass
class _History:
    path: str
    bookmark: Bookmark = field(default_factory=Bookmark)
    steps: Steps = field(default_factory=dict)

    def catch_up(self) -> None:
        with open(self.path, "rb", buffering=0) as file:
            if not self.bookmark.fits(file):
                self.bookmark = Bookmark()
            for lines in self.bookmark.skim(file, [MARKER]):
                for line in lines:
                    with suppress(ValueError):
                        if step := step_in(parse(line)):
                            self.steps.setdefault(step.mark, step.time)


class Replays:
    def __init__(self, tree: LogTree) -> None:
        self._tree = tree
        self._histories: OrderedDict[str, tuple[Poll, _History | None]] = OrderedDict()

    def is_copy(self, step: Step, state: State, poll: Poll) -> bool:
        if "parent" not in state:
            return False
        forked: float = state.setdefault("opened", step.time)
        last: float = state.get("copied at", forked)
        at_once = step.time < min(last + _GAP, forked + _LONGEST)
        parents = self._steps_of(state["parent"], poll)
        if parents is None:
            copied = at_once
        elif step.mark not in parents:
            copied = False
        elif at_once or step.is_record or parents[step.mark] == step.time:
            copied = True
        else:
            # What the parent did after the fork is no part of a replay, however alike it looks.
            earlier = [mark for mark, time in parents.items() if time <= forked] if "copied" not in state else []
            copied = parents[step.mark] <= forked and (not earlier or self._opens_replay(step, earlier, state, poll))
        if copied:
            state["copied at"], state["copied"] = max(last, step.time), state.get("copied", 0) + 1
            return True
        if parents is None and state.get("copied", 0) < 2:
            # A slow replay cannot be ruled out. Under the parent's name, its forks at least share one copy.
            state["shared with"] = state["parent"]
        elif parents is None and step.time < forked + _LONGEST:
            state["copied at"] = step.time  # The replay may only have stalled. If so, the burst goes on.
            return False
        del state["parent"]
        return False

    def _opens_replay(self, step: Step, earlier: list[str], state: State, poll: Poll) -> bool:
        """A sub-agent with no replay can take the same first step as its parent. The rest does not follow."""
        own = self._steps_of(state["session"], poll)
        if own is None or earlier[-1] in own:
            return True
        return any(mark != step.mark and abs(own.get(mark, 0) - step.time) < _GAP for mark in earlier)

    def _steps_of(self, session: str, poll: Poll) -> Steps | None:
        """Read however old its log is, and at most once in a poll. None if it is gone, compressed or unreadable."""
        checked, history = self._histories.pop(session, (None, None))
        if checked is not poll:
            if not (history and history.path in self._tree.logs):
                path = self._log_of(session, poll)
                history = _History(path) if path else None
            try:
                if history:
                    history.catch_up()
            except OSError:
                history = None
        self._histories[session] = poll, history
        if len(self._histories) > _HISTORIES_KEPT:
            self._histories.popitem(last=False)
        return history.steps if history else None

    def _log_of(self, session: str, poll: Poll) -> str | None:
        logs, ending = self._tree.logs, f"-{session}.jsonl"
        if named := [path for path in logs if path.endswith(ending)]:
            return max(named, key=lambda path: logs[path].size)
        renamed = [path for path in logs if logs[path].written >= poll.since and not _AS_CODEX_NAMES.search(path)]
        for path in renamed:
            with suppress(OSError, ValueError), open(path, "rb") as file:
                first = file.readline(1024 * 1024)
                if session.encode() in first and text_at(parse(Marked(0, first)), "payload", "id") == session:
                    return path
        return None
