"""What a process is called: its program, and the script or module that an interpreter runs."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from spend_watchdog.host.processes import ProcessInfo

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


def names_of(proc: ProcessInfo) -> list[str]:
    """The most telling one first."""
    argv = proc.argv()
    program = os.path.basename(argv[0]) if argv else ""
    exe = os.path.basename(proc.exe() or "")
    names = [script_of(program, argv[1:]), program, exe, proc.comm if len(proc.comm) < _COMM_LENGTH else ""]
    return [name for name in names if name]


def label(proc: ProcessInfo) -> str:
    """Without its arguments, which may hold a key or a prompt."""
    name = next(iter(names_of(proc)), proc.comm)
    return f"{name.split(' ')[0][:60]}[{proc.pid}]"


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
    if program == "java":
        return os.path.basename(arguments[arguments.index("-jar") + 1]) if "-jar" in arguments[:-1] else ""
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
                return os.path.basename(word.rstrip("/"))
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
