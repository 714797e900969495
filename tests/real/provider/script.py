"""What a test has the model reply, one step for each call."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Step:
    """Calls `tool`, or runs `command` in whichever shell tool the agent has. With neither, it ends the task."""

    command: str | None = None
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    output_tokens: int = 2_000
    grow_context: int = 0  # Tokens added to the prompt, from this call until the next compaction.


FINISH = Step()


class Script:
    """A sub-agent may run beside its parent, so each has its own steps. One that has run out of them finishes."""

    def __init__(self, task: Iterable[Step] = (), subagent: Iterable[Step] = ()) -> None:
        self._task, self._subagent = iter(task), iter(subagent)

    def next_step(self, *, subagent: bool) -> Step:
        return next(self._subagent if subagent else self._task, FINISH)
