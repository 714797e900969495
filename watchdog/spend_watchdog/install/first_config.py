"""The config that `init` writes, from what each type detects on this host. It names secrets and never holds one."""

import json
import os
import pwd
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from spend_watchdog.config.locations import NAME
from spend_watchdog.config.registry import KINDS, settings_class
from spend_watchdog.config.traits import Machine, Suggestion
from spend_watchdog.core.units import dollars
from spend_watchdog.host import processes
from spend_watchdog.host.names import AGENTS, names_of
from spend_watchdog.install.first_limits import DAYS, FirstLimits, Fitted
from spend_watchdog.install.shipped import shipped

_AGENT_PROGRAMS = AGENTS
_DRY_RUN = "dry-run  # Alerts, but stops nothing. Change it to enforce once the limits suit you."
_EXAMPLE_TARGET = """\
  # Add it to the stop list of each rule.
  # agent:
  #   type: process
  #   name: agent.py"""


def inspect_machine(config: Path) -> Machine:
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
    running = {name for proc in processes.scan().values() if proc.uid() == uid for name in names_of(proc)}
    return Machine(user, home, frozenset(variables), tuple(name for name in _AGENT_PROGRAMS if name in running))


class FirstConfig:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._lines: dict[str, list[str]] = {section: [] for section in KINDS}
        self._groups: dict[str, list[Suggestion]] = {}  # The sources of each group.
        self._stops: dict[str, list[str]] = {}  # The targets of each group.
        self.found: list[str] = []  # For the user to read.
        self.has_alert = False
        for section in KINDS:
            # Agents' logs come first, since the first group's rules get the plainest names.
            for kind, suggestion in sorted(_detected(section, machine), key=lambda pair: pair[1].group != "logs"):
                self._add(section, kind, suggestion)
        for program in machine.agents:
            self._add_running(program)
        if not self._groups:
            found = "No agent logs, admin keys or AWS config. The file's usage-log source is for your agent to write."
            path, remark = machine.home / "agent-usage.jsonl", "A JSON line for each call, written by your agent."
            self._add("sources", "usage-log", Suggestion("usage", {"path": path}, remark, found))

    def text(self, limits: FirstLimits | None = None, *, enforce: bool = False) -> str:
        """A rule that `limits` leaves out has its usual limit."""
        fitted = limits.rules if limits else {}
        mode = "enforce  # In dry-run it alerts, but stops nothing." if enforce else _DRY_RUN
        advice = f"A peak is from your last {DAYS} days, and other limits" if fitted else "These limits"
        lines = [
            f"# yaml-language-server: $schema={shipped('deploy/config.schema.json').as_uri()}",
            "# A ${NAME} is read from the file credentials/NAME beside this one, or from the environment.",
            "",
            f"mode: {mode}",
            "update_prices: true  # Download the prices of new models while running.",
            *("", "sources:", *self._lines["sources"]),
            *("", "targets:", *(self._lines["targets"] or [_EXAMPLE_TARGET])),
            *("", "alerts:", *self._lines["alerts"]),
            *("", f"rules:  # {advice} are guesses. Keep each well above your usual spend."),
            *(*self._rules(fitted), ""),
        ]
        return "\n".join(lines)

    def _rules(self, fitted: Mapping[str, Fitted]) -> Iterator[str]:
        for number, (group, sources) in enumerate(self._groups.items()):
            if number == 1:
                yield "  # These have rules of their own, since one rule must never see a call twice."
            if not (targets := self._stops.get(sources[0].beside or group)):
                yield "  # The next rules only alert, until you give them a target: stop: [NAME]"
            names = ", ".join(source.name for source in sources)
            stop = f", stop: [{', '.join(targets)}]" if targets else ""
            for rule, limit in sources[0].limits.items():
                title = f"{group}-{rule}" if number else rule
                remark = ""
                if title in fitted:
                    limit = re.sub(r"(?<=spend: \$)\d+", str(fitted[title].dollars), limit)
                    remark = f"  # Peak: {dollars(fitted[title].peak)}"
                yield f"  {title}: {{sources: [{names}], {limit}{stop}}}{remark}"

    def _add(self, section: str, kind: str, entry: Suggestion) -> None:
        margin = "  # " if entry.commented_out else "  "
        lines = [f"{entry.name}:  # {entry.remark}" if entry.remark else f"{entry.name}:"]
        lines += [f"  {key}: {_as_yaml(value)}" for key, value in {"type": kind, **entry.settings}.items()]
        self._lines[section] += [margin + line for line in lines]
        if entry.found:
            self.found.append(entry.found)
        self.has_alert |= section == "alerts" and not entry.commented_out
        if section == "sources" and not entry.commented_out:
            self._groups.setdefault(entry.group, []).append(entry)
            for program in entry.programs:
                self._pause(program, entry.group)

    def _add_running(self, program: str) -> None:
        """An agent with no logs of its own here is stopped only by rules that may see its spend."""
        group = next((name for name in ("api", "litellm") if name in self._groups), None)
        if group and not self._has_target(program):
            self._pause(program, group)
        unseen = (
            ""
            if self._has_target(program)
            else f", but no source sees it. Cap it with: {NAME} exec --spend 50 -- {program}"
        )
        self.found.append(f"{program} is running{unseen}")

    def _pause(self, program: str, group: str) -> None:
        if not self._has_target(program):
            user, action = _quoted(self._machine.user), "pause  # Loses no work. Or: kill."
            self._add("targets", "process", Suggestion(program, {"name": program, "user": user, "action": action}))
        self._stops.setdefault(group, []).append(program)

    def _has_target(self, program: str) -> bool:
        return any(program in targets for targets in self._stops.values())


def _detected(section: str, machine: Machine) -> Iterator[tuple[str, Suggestion]]:
    for kind in KINDS[section]:
        if entry := settings_class(section, kind).detect(machine):
            name, found = (text.replace("{type}", kind, 1) for text in (entry.name, entry.found))
            yield kind, entry._replace(name=name, found=found)


def _as_yaml(value: str | Path | list[Path]) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_quoted, value))}]"
    return _quoted(value) if isinstance(value, Path) else value


def _quoted(value: object) -> str:
    return str(value) if re.fullmatch(r"[\w/][\w/.-]*", str(value)) else json.dumps(str(value), ensure_ascii=False)
