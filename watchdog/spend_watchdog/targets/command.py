"""`type: command`: a program of the owner's, for whatever the other targets cannot reach."""

import hashlib
import os
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from threading import Event, Lock
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from spend_watchdog.config import variables
from spend_watchdog.config.settings import Config, Runaway, TargetSettings
from spend_watchdog.config.traits import Effect, Needs
from spend_watchdog.config.values import Flag, Interval, Many, Unset, scalar
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding, Found, Outcome, Resource, Sweep, Target
from spend_watchdog.core.state import Hold
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import duration
from spend_watchdog.host import children

_LONGEST_TIMEOUT = 100  # The engine gives an undo no more than `Target.deadline`.
_TAIL = 4096
_VALUE = "SPEND_WATCHDOG_VALUE"
_LONGEST_SCRIPT = 1 << 20


def _argument(value: object) -> str:
    """Exactly as typed: a program may want an empty argument, or one with spaces around it."""
    text = value if isinstance(value, str) else scalar(value)
    if "\0" in text:
        raise ValueError("holds a NUL character, which no argument can")
    return text


Arguments = Annotated[
    Many[Annotated[str, PlainValidator(_argument, json_schema_input_type=str | float)]], Field(min_length=1)
]


class CommandSettings(TargetSettings):
    run: Arguments
    undo: Arguments | None = None
    timeout: Interval = 30
    repeat: Flag = False
    every: Interval = 1

    def build(self, config: Config) -> Target:
        return CommandTarget(self.run, self.undo, self.timeout, config, repeat=self.repeat)

    @classmethod
    def undoer(cls, config: Config, hold: Hold) -> Target:
        return CommandTarget((), None, _LONGEST_TIMEOUT, config)

    def origin(self) -> dict[str, Any]:
        return {"type": self.type, "run": _typed(self.run), "undo": _typed(self.undo or ())}

    def mistakes(self, name: str, config: Config) -> Iterator[tuple[str, str]]:
        for key, line in (("run", self.run), ("undo", self.undo)):
            if line and not line[0].strip():
                yield key, "starts with an empty program"
            elif line and _is_shell_text(line[0], _folder(config)):
                yield key, "is never given to a shell. List the program and each argument, as in [docker, kill, agent]"
        if self.timeout > _LONGEST_TIMEOUT:
            yield "timeout", f"is over the longest, {_LONGEST_TIMEOUT}s"

    def needs(self, name: str) -> Needs:
        return Needs(commands=(*self.run, *(self.undo or ())))

    def effect(self, agent: Runaway, config: Config) -> Effect:
        provided = ["its command does what it should"]
        return Effect(("instances", "launches") if agent.provider == "ec2" else ("calls",), provided)


class CommandTarget(Target):
    verbs = ("run", "ran")
    nouns = ("command", "commands")

    def __init__(
        self, run: Sequence[str], undo: Sequence[str] | None, timeout: float, config: Config, *, repeat: bool = False
    ) -> None:
        self._run = run
        self._undo = undo
        self._timeout = timeout
        self._repeat = repeat
        self._folder = _folder(config)
        self._state_dir = config.state_dir
        self._turn = Lock()

    def narrows(self, label: str) -> bool:
        return True  # So that it is run for each value, also when several trip together.

    def find(self, sweep: Sweep) -> Found:
        key = f"command {_digest((*self._run, *(self._undo or ())))}"
        if sweep.only is not None and self._undoes_one_value:
            key += f" {sweep.only}"
        return Found([Resource(key, _name(self._run), running=self._repeat or not sweep.succeeded)])

    def stop(self, resources: Sequence[Resource], sweep: Sweep) -> Outcome:
        (resource,) = resources
        about = {f"SPEND_WATCHDOG_{key.upper()}": safe(sweep.about.get(key, "")) for key in ("rule", "headline")}
        about[_VALUE] = safe(sweep.only or "")
        try:
            self._program(self._run)  # What cannot even start needs no undo.
            if self._undo and not (sweep.succeeded and resource.id in sweep.holds):
                held = Resource(resource.id, f"what {resource.label} stopped")
                sweep.hold([(held, {"run": _digest(self._run), "undo": _typed(self._undo), "about": about})])
            with nullcontext() if self._runs_for_one_value else self._turn:
                if sweep.cancelled.is_set():
                    raise Failure(f"{resource.label} did not get its turn")
                self._execute(self._run, about, sweep.cancelled)
        except Failure as failure:
            return Outcome(survivors=[str(failure)])
        if sweep.succeeded:
            return Outcome()  # A repeat that works is no news, for the alerts or the journal.
        hints = [] if self._undo else [f"What {resource.label} stopped is not put back: its target has no undo."]
        return Outcome(stopped=[resource.label], hints=hints)

    def undo(self, hold: Hold) -> None:
        """The config's own `undo` is used, so that one that fails can be mended.

        If `run` has been edited too, the target may now be about something else, and the recorded one goes first.
        """
        record, about = hold.undo, hold.undo["about"]
        if not self._undo or record.get("run") != _digest(self._run):
            recorded = self._recorded(record)
            try:
                return self._execute(recorded, about, Event())
            except Failure:
                if not self._undo:
                    raise
        return self._execute(self._undo, about, Event())

    def probe(self) -> list[Finding]:
        findings = []
        for key, line in (("run", self._run), ("undo", self._undo)):
            try:
                if line:
                    findings.append(Finding("proven", f"{key}: {variables.unfill(self._program(line))} is executable"))
            except Failure as failure:
                findings.append(Finding("fault", f"{key}: {failure}"))
        return [*findings, Finding("warning", "whether the command works: that shows only when it is run")]

    @cached_property
    def _runs_for_one_value(self) -> bool:
        """A `run` that does the same for every value may not bear two copies of itself, so the values take turns."""
        return self._mentions_value(self._run)

    @cached_property
    def _undoes_one_value(self) -> bool:
        """An `undo` that lifts the stop for every value must wait for the last, so all then share one hold."""
        return self._mentions_value(self._undo or ())

    def _mentions_value(self, line: Sequence[str]) -> bool:
        """Whether the value's variable is in an argument, or in a script that one names."""
        texts = [os.fsencode(word) for word in line]
        for word in line:
            paths = [str(self._folder / os.path.expanduser(word)), shutil.which(word) or ""]
            for path in filter(os.path.isfile, paths):
                with suppress(OSError), open(path, "rb") as script:
                    texts.append(script.read(_LONGEST_SCRIPT))
        return any(_VALUE.encode() in text for text in texts)

    def _recorded(self, record: Mapping[str, Any]) -> list[str]:
        if os.geteuid() == 0 and self._state_dir.stat().st_uid != 0:
            raise Failure("root does not run a command that another user recorded. Start the service, which will")
        try:
            return [variables.fill(word, self._folder, required=True) for word in record["undo"]]
        except ValueError as error:
            raise Failure(str(error)) from None

    def _program(self, line: Sequence[str]) -> str:
        if unset := next((word for word in line if isinstance(word, Unset)), None):
            raise Failure(f"{unset} is not set")
        program = str(self._folder / os.path.expanduser(line[0])) if "/" in line[0] else line[0]
        if found := shutil.which(program):
            return found
        raise Failure(f"{variables.unfill(program)} is not found, or is not executable")

    def _execute(self, line: Sequence[str], about: Mapping[str, str], cancelled: Event) -> None:
        argv, env = [self._program(line), *line[1:]], {**os.environ, **about}
        with children.running(_name(line), argv, cwd=self._folder, env=env, stdout=DEVNULL, stderr=PIPE) as child:
            said = _wait(child, self._timeout, cancelled)
            late = child.returncode is None
        if late:
            raise Failure(f"{_name(line)} did not finish within {duration(self._timeout)}{said}")
        if child.returncode:
            raise Failure(f"{_name(line)} ended with status {child.returncode}{said}")


def _wait(child: Popen[bytes], timeout: float, cancelled: Event) -> str:
    """The last line of its errors. `communicate` would keep them all, and wait for any daemon that it leaves."""
    assert child.stderr
    os.set_blocking(child.stderr.fileno(), False)
    end, tail, over = time.monotonic() + timeout, b"", False
    while not over:
        over = child.poll() is not None or time.monotonic() > end or cancelled.is_set()
        try:
            chunk = os.read(child.stderr.fileno(), 1 << 16)
        except BlockingIOError:
            chunk = b""
        tail = (tail + chunk)[-_TAIL:]
        if not chunk and not over:
            time.sleep(0.01)
    last = variables.unfill(tail.decode(errors="replace")).strip().rpartition("\n")[2]
    return f": {safe(last, 200)}" if last else ""


def _typed(line: Sequence[str]) -> list[str]:
    """With `${NAME}` in the place of each secret."""
    return [variables.unfill(word) for word in line]


def _digest(line: Sequence[str]) -> str:
    return hashlib.sha256(os.fsencode(shlex.join(_typed(line)))).hexdigest()[:16]


def _name(line: Sequence[str]) -> str:
    """Without its arguments, which may hold a token."""
    return os.path.basename(variables.unfill(line[0]))


def _folder(config: Config) -> Path:
    return config.path.parent if config.path else Path("/")


def _is_shell_text(program: str, folder: Path) -> bool:
    return len(program.split()) > 1 and not os.path.exists(folder / os.path.expanduser(program))
