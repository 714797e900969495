"""What a process is called: its program, and the script or module that an interpreter runs."""

import hashlib
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from spend_watchdog.host.processes import ProcessInfo, boot_id

SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "csh", "tcsh")
_COMM_LENGTH = 15  # The kernel cuts a name here, so one this long may be the start of another.


class _Options(NamedTuple):
    inline: str  # Short options after which there is no script, only code.
    valued: str  # Short options that take a value.
    long_inline: tuple[str, ...] = ()
    long_valued: tuple[str, ...] = ()


_NODE_VALUED = ("--require", "--import", "--loader", "--experimental-loader", "--env-file", "--config", "--title")
_INTERPRETERS = {
    r"(python|pypy)[\d.]*[tdw]?": _Options("c", "WXm", long_valued=("--check-hash-based-pycs",)),
    r"node(js)?|bun|deno|tsx|ts-node": _Options("ep", "rC", ("--eval", "--print", "--check"), _NODE_VALUED),
    "|".join(SHELLS): _Options("csn", "oO", long_valued=("--rcfile", "--init-file")),
    r"(ruby|perl)[\d.]*": _Options("eEc", "IrMC"),
    r"php[\d.]*": _Options("rl", "cd"),
}
# A coding agent also runs under other names than its command: as a file in its package, or with a title that it sets.
# Each pattern must fit the end of a path or title, from a slash on.
_AGENT_FORMS = {
    "claude": r"claude(\.exe)?|claude bg-[a-z-]+|claude/versions/\d+\.\d[^/]*|claude-(code|agent-sdk)/cli\.js",
    "codex": r"codex(-(x86_64|aarch64)-(unknown-linux-(musl|gnu)|apple-darwin))?|codex/bin/codex\.js",
    "gemini": r"gemini|gemini-cli/(bundle/gemini|dist/index)\.js",
    "openclaw": r"openclaw(\.mjs|-gateway|-agent)?|openclaw/dist/(index|entry)\.m?js",
    "opencode": r"\.?opencode(\.exe)?",
    "aider": r"aider",
    "openhands": r"openhands",
}
AGENTS = tuple(_AGENT_FORMS)
_AGENT = re.compile("(?:^|/)(?:" + "|".join(f"(?P<{name}>{forms})" for name, forms in _AGENT_FORMS.items()) + r")\Z")


def names_of(proc: ProcessInfo) -> list[str]:
    """The most telling one first. Any form of a coding agent has the name of that agent's command too."""
    paths = _paths_of(proc)
    names = [*map(os.path.basename, paths), proc.comm if len(proc.comm) < _COMM_LENGTH else "", _agent_in(paths)]
    return [name for name in names if name]


def agent_of(proc: ProcessInfo) -> str | None:
    """Which of `AGENTS` it is."""
    return next((name for name in names_of(proc) if name in AGENTS), None)


class _Paths(NamedTuple):
    script: str
    title: str  # The first word of the command line, which a program can rewrite.
    exe: str


def _paths_of(proc: ProcessInfo) -> _Paths:
    title, *arguments = proc.argv() or [""]
    return _Paths(_script_path(os.path.basename(title), arguments), title, proc.exe() or "")


def _agent_in(paths: _Paths) -> str | None:
    # OpenClaw takes the title of whichever subcommand it runs. A program such as openclaw-backup is not Node.
    if paths.title.startswith("openclaw-") and os.path.basename(paths.exe) in ("node", "nodejs", "bun"):
        return "openclaw"
    return next((form.lastgroup for path in paths if (form := _AGENT.search(path))), None)


def label(proc: ProcessInfo) -> str:
    """Without its arguments, which may hold a key or a prompt."""
    name = next(iter(names_of(proc)), proc.comm)
    return f"{name.split(' ')[0][:60]}[{proc.pid}]"


def unique_label(proc: ProcessInfo) -> str:
    """Such as `agent.py[4242]@3fa9c1`. Its end tells it from any other process that has had or will have this pid."""
    return f"{label(proc)}@{fingerprint(proc)}"


def is_unique_label(text: str) -> bool:
    return re.search(r"\[\d+\]@[0-9a-f]{6}\Z", text) is not None


def has_unique_label(proc: ProcessInfo, text: str) -> bool:
    """The name is left out of it, since a process can change its own."""
    return text.endswith(f"[{proc.pid}]@{fingerprint(proc)}")


def fingerprint(proc: ProcessInfo) -> str:
    return hashlib.sha256(f"{boot_id()} {proc.pid} {proc.start}".encode()).hexdigest()[:6]


def is_owners_command(argv: Sequence[str]) -> bool:
    """Whether it is a command such as `sudo spend-watchdog resume workers`, which may fit the agent's pattern."""
    words = [os.path.basename(word) for word in argv]
    if words[:1] == ["sudo"]:
        del words[0]
    program = (script_of(words[0], words[1:]) or words[0]) if words else ""
    if program not in ("spend-watchdog", "spend_watchdog") or program not in words[:-1]:
        return False
    return words[words.index(program) + 1] != "exec"


@lru_cache(maxsize=256)
def _options_of(program: str) -> _Options | None:
    return next((o for pattern, o in _INTERPRETERS.items() if re.fullmatch(pattern, program, re.I)), None)


def script_of(program: str, arguments: Sequence[str]) -> str:
    """`agent.py` in `python -u agent.py`; nothing in `vim agent.py`; `pylint` in `python -m pylint agent.py`."""
    return os.path.basename(_script_path(program, arguments))


def _script_path(program: str, arguments: Sequence[str]) -> str:
    if program == "java":
        return arguments[arguments.index("-jar") + 1] if "-jar" in arguments[:-1] else ""
    options = _options_of(program)
    rest = iter(arguments)
    for word in rest if options else ():
        assert options
        if word == "-" or word.partition("=")[0] in options.long_inline:
            return ""
        if word in options.long_valued:
            next(rest, "")
        elif not word.startswith("-"):
            if not (word == "run" and program in ("bun", "deno")):
                return word.rstrip("/")
        elif not word.startswith("--"):
            for index, letter in enumerate(word[1:], 2):
                if letter in options.inline:
                    return ""
                if letter in options.valued:
                    value = word[index:] or next(rest, "")
                    if letter == "m":
                        return value
                    break
    return ""
