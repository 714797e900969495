"""Commands that hand their work to a service. It runs outside their processes, where `exec` cannot meter or stop it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import NamedTuple

import psutil

from spend_watchdog.core.errors import Refusal
from spend_watchdog.gateway.dialects import DIALECTS
from spend_watchdog.host import processes

# These keep an agent's work in its own processes, also when a script starts it.
KEEP_INSIDE = {
    "CODEX_EXEC_SERVER_URL": "",  # Set and empty, it keeps Codex from using its shared background server.
    "CLAUDE_CODE_DISABLE_AGENT_VIEW": "1",  # Claude Code then refuses --bg and /background.
}


class Handoff(NamedTuple):
    command: str  # Such as "docker run".
    remedy: str

    def __str__(self) -> str:
        return f"`{self.command}` hands its work to a service that exec can neither meter nor stop. {self.remedy}"


_IN_THE_CONTAINER = "Run `spend-watchdog exec` inside the container"
# By program: the words that make it hand its work over, and what to do instead.
_HANDOFFS = {
    "docker": (("run", "exec", "start", "up"), _IN_THE_CONTAINER),
    "docker-compose": (("run", "exec", "start", "up"), _IN_THE_CONTAINER),
    "podman": (("run", "exec", "start", "up"), _IN_THE_CONTAINER),
    "nerdctl": (("run", "exec", "start", "up"), _IN_THE_CONTAINER),
    "kubectl": (("run", "exec"), _IN_THE_CONTAINER),
    "claude": (("--bg", "--background"), "Use `claude -p`, and put `exec` itself in the background"),
    "codex": (("--remote",), "Run the server under `exec`, or leave out --remote"),
    "opencode": (("attach", "--attach"), "Run `opencode serve` under `exec`, or do not attach"),
}


def handoff_in(argv: Sequence[str]) -> Handoff | None:
    for place, word in enumerate(argv[:2]):  # The first may be an interpreter, or sudo.
        program = PurePath(word).name
        words, remedy = _HANDOFFS.get(program, ((), ""))
        for name in _flags_and_subcommands(argv[place + 1 :]):
            if name in words:
                return Handoff(f"{program} {name}", remedy)
    return None


def _flags_and_subcommands(arguments: Sequence[str]) -> Iterator[str]:
    """Not the words after the subcommand, which may be a prompt or a container's name."""
    past_subcommand = False
    for previous, argument in pairwise(["", *arguments]):
        if argument.startswith("-"):
            yield argument.partition("=")[0]
        elif not past_subcommand:
            yield argument
            may_be_value = previous.startswith("-") and "=" not in previous
            past_subcommand = not may_be_value and argument not in ("compose", "container")


def refuse_handoff(argv: Sequence[str]) -> None:
    """A command that passes a base URL on, as `docker run -e OPENAI_BASE_URL` does, may be metered after all."""
    passes_base_url = any(name in word for each in DIALECTS.values() for name in each.variables for word in argv)
    if (handoff := handoff_in(argv)) and not passes_base_url:
        raise Refusal(f"{handoff}. To run it anyway, add --no-intercept")


def running_handoffs() -> Iterator[Handoff]:
    """Among this process's descendants."""
    for child in psutil.Process().children(recursive=True):
        if (proc := processes.look_up(child.pid)) and (handoff := handoff_in(proc.argv())):
            yield handoff
