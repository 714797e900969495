"""From an agent's session to the processes that run it.

Claude Code and Codex leave a link between the two. The other agents leave none, and are told apart only by their
working folder. An agent can forge either, so both only choose among processes that the caller has already selected.
"""

import json
import os
import re
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from spend_watchdog.core.charges import labels
from spend_watchdog.host import processes
from spend_watchdog.host.names import agent_of, label
from spend_watchdog.host.processes import ProcessInfo

_LONGEST_RECORD = 64 * 1024
_LONGEST_FOLDER = 200  # No more than this is read from a log.
_CODEX_LOG = re.compile(r"rollout-(?:[\d-]+T\d\d-\d\d-\d\d-)?(?P<session>.+)\.jsonl")
# First arguments. With these, Claude Code runs no session, and the other agents run those of any folder.
_CLAUDE_SERVICES = ("daemon", "--bg-pty-host", "--bg-spare", "agents", "attach", "logs", "mcp")
_SERVERS = ("app-server", "serve", "web", "acp")

# The ids of the sessions that each process runs. None if it keeps no link, or the watchdog may not see it.
Links = Mapping[ProcessInfo, set[str] | None]


class Session(NamedTuple):
    id: str
    agent: str  # One of `names.AGENTS`.
    folder: str | None  # Where it works, if that is known.
    homes: Sequence[Path] = ()  # Where its agent's logs were read.


class Choice(NamedTuple):
    procs: list[ProcessInfo]
    note: str = ""  # Why they may be more than the session.


def choose(session: Session, members: Sequence[ProcessInfo], agents: Sequence[ProcessInfo], just_spent: bool) -> Choice:
    """The `members` that are linked to the session, or else the fewest of `agents` that are sure to include it."""
    links = {proc: _sessions_in(proc, session) for proc in members}
    if procs := [proc for proc, ids in links.items() if ids and session.id in ids]:
        # Only Codex's has links. An editor that starts it puts options before the subcommand.
        server = next((proc for proc in procs if "app-server" in proc.argv()), None)
        if server is None:
            return Choice(procs)
        windows = "Their windows stay open, and a prompt typed in one is sent if the server runs again"
        return Choice(
            procs, f"the session runs in a shared server, {label(server)}, so all its sessions stop. {windows}"
        )
    # Where links are kept, a process without one is starting or idle, and must not be taken for the session coming
    # back. But a session that has just spent may have lost its link: Claude Code's is a file that anyone can remove,
    # and if no Codex shows one, this version may keep none.
    may_be_lost = just_spent and (session.agent == "claude" or not any(links.values()))
    others = _parts_of_other_sessions(links)
    suspects = [proc for proc in agents if proc.pid not in others and (links[proc] is None or may_be_lost)]
    if not (procs := [proc for proc in suspects if _may_run(proc, session)]):
        return Choice([])
    in_one_folder = all(_is_in_folder(proc, session) for proc in procs)
    scope = f"in {session.folder}" if in_one_folder else "that could be running it, in any folder"
    return Choice(procs, f"nothing links the session to one process, so this stops every {session.agent} {scope}")


def _sessions_in(proc: ProcessInfo, session: Session) -> set[str] | None:
    if session.agent == "claude":
        return _claude_sessions(proc, session.homes)
    return _codex_sessions(proc) if session.agent == "codex" else None


def _parts_of_other_sessions(links: Links) -> set[int]:
    """Linked processes, their launchers and what they have started. Any of these may bear the agent's name."""
    parents = {proc.pid: proc.parent for proc in links}
    linked = {proc.pid for proc, ids in links.items() if ids}
    found = set(linked)
    for proc in links:
        line = [proc.pid]
        while parents[line[-1]] in parents and parents[line[-1]] not in line:
            line.append(parents[line[-1]])
        if proc.pid in linked:
            found.update(line)
        elif linked.intersection(line):
            found.add(proc.pid)
    return found


def _may_run(proc: ProcessInfo, session: Session) -> bool:
    if session.agent == "claude":
        if _subcommand(proc) in _CLAUDE_SERVICES:
            return False
    elif session.agent == "openclaw" or _subcommand(proc) in _SERVERS:  # OpenClaw works in folders of its own.
        return True
    resumed_elsewhere = any(word.rpartition("=")[2] == session.id for word in proc.argv())
    return resumed_elsewhere or _is_in_folder(proc, session) is not False


def _subcommand(proc: ProcessInfo) -> str:
    return next(iter(proc.argv()[1:]), "")


def _is_in_folder(proc: ProcessInfo, session: Session) -> bool | None:
    """None if either folder is unknown. The agent wrote the session's, so it may be no path at all."""
    with suppress(psutil.Error, OSError, ValueError):
        if session.folder and os.path.isabs(session.folder) and (own := psutil.Process(proc.pid).cwd()):
            # The session's folder comes as a label, which is cut short and has no unusual characters.
            return own == os.path.realpath(session.folder) or any(
                value == session.folder for _, value in labels(whole=own, cut=own[:_LONGEST_FOLDER])
            )
    return None


def _codex_sessions(proc: ProcessInfo) -> set[str] | None:
    """Codex holds the log of each session that it runs open for writing."""
    try:
        files = psutil.Process(proc.pid).open_files()
    except psutil.NoSuchProcess:
        return set()
    except (psutil.Error, OSError):
        return None
    written = (os.path.basename(file.path) for file in files if getattr(file, "mode", "") != "r")  # Only Linux says.
    return {log["session"] for name in written if (log := _CODEX_LOG.fullmatch(name))}


def _claude_sessions(proc: ProcessInfo, homes: Sequence[Path]) -> set[str] | None:
    """Claude Code keeps a record for each of its processes, which stays behind if the process is killed."""
    folders = [home / "sessions" for home in homes or _claude_homes(proc)]
    for folder in folders:
        with suppress(OSError, ValueError, RecursionError, KeyError, TypeError):
            record, written = _read_record(folder / f"{proc.pid}.json")
            if processes.HAS_PROC:
                is_current = int(record["procStart"]) == round(proc.start * os.sysconf("SC_CLK_TCK"))
            else:
                is_current = written >= proc.started_at()
            if is_current:
                return {str(record["sessionId"])}
    # The dot makes it false for a folder that the watchdog may not enter.
    return set() if any(os.path.isdir(f"{folder}/.") for folder in folders) else None


def _claude_homes(proc: ProcessInfo) -> list[Path]:
    """Without the agent's logs, as when it reports by OpenTelemetry, its environment says where its home is."""
    with suppress(psutil.Error, OSError, KeyError):
        if agent_of(proc) == "claude":
            variables = psutil.Process(proc.pid).environ()
            return [Path(variables.get("CLAUDE_CONFIG_DIR") or f"{variables['HOME']}/.claude")]
    return []


def _read_record(path: Path) -> tuple[Any, float]:
    """Its JSON, and when it was written. A pipe or a device in its place must not hold up the stop."""
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("not a file")
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
        return json.loads(file.read(_LONGEST_RECORD), parse_float=str, parse_constant=str), status.st_mtime
