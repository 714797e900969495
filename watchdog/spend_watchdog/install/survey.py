"""What is on this host. It sees that folders and variables exist, reads none of them, and contacts nothing."""

import os
import pwd
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from spend_watchdog.host import processes
from spend_watchdog.host.names import names_of

# A source's type, to its program, the variable that moves its folder, and that folder's usual places.
CODING_AGENTS = {
    "claude-code": ("claude", "CLAUDE_CONFIG_DIR", (".claude", ".config/claude")),
    "codex": ("codex", "CODEX_HOME", (".codex",)),
}
_AGENT_PROGRAMS = ("claude", "codex", "aider", "gemini", "openclaw", "opencode", "openhands")
_AWS_VARIABLES = ("AWS_PROFILE", "AWS_ACCESS_KEY_ID", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE")


@dataclass(frozen=True)
class Survey:
    user: str
    home: Path
    logs: dict[str, list[Path]]  # By the source's type.
    variables: frozenset[str]  # Names only.
    aws: bool
    running: tuple[str, ...]  # This user's agents, by program.

    def first_set(self, *names: str) -> str | None:
        return next((name for name in names if name in self.variables), None)


def survey(config: Path) -> Survey:
    uid, home = os.geteuid(), Path.home()
    user = str(uid)
    with suppress(KeyError):
        user = pwd.getpwuid(uid).pw_name
        if uid == 0 and os.environ.get("SUDO_USER", "root") != "root":  # The agents are the person's, not root's.
            person = pwd.getpwnam(os.environ["SUDO_USER"])
            uid, user, home = person.pw_uid, person.pw_name, Path(person.pw_dir)
    variables = {name for name, value in os.environ.items() if value.strip()}
    with suppress(OSError):
        variables.update(os.listdir(config.parent / "credentials"))
    aws = any(os.path.exists(home / ".aws" / name) for name in ("config", "credentials"))
    names = {name for proc in processes.scan().values() if proc.uid() == uid for name in names_of(proc)}
    running = tuple(program for program in _AGENT_PROGRAMS if program in names)
    return Survey(
        user, home, dict(_logs(home)), frozenset(variables), aws or bool(variables & {*_AWS_VARIABLES}), running
    )


def _logs(home: Path) -> Iterator[tuple[str, list[Path]]]:
    for kind, (_, variable, usual) in CODING_AGENTS.items():
        moved = os.environ.get(variable)
        places = [Path(os.path.expanduser(moved)).absolute()] if moved else [home / name for name in usual]
        if folders := list(filter(os.path.isdir, places)):
            yield kind, folders
