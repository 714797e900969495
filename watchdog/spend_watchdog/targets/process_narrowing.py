"""Under `each: session` or `each: process`: the part of a `process` target's selection that is to be stopped."""

import re
from collections.abc import Sequence

from spend_watchdog.config.settings import Config
from spend_watchdog.core.ports import Sweep
from spend_watchdog.core.rules import POOLED, UNLABELLED
from spend_watchdog.host.names import AGENTS, agent_of, has_unique_label, is_unique_label
from spend_watchdog.host.processes import ProcessInfo
from spend_watchdog.host.sessions import Choice, Session, choose
from spend_watchdog.sources.base.log_source import AgentSettings

LABELS = ("session", "process")


def narrow(config: Config, sweep: Sweep, members: Sequence[ProcessInfo], named: Sequence[ProcessInfo]) -> Choice:
    """Roots from among `members`. `named` are those that the config picks out as agents, whatever they are called."""
    value = sweep.only or UNLABELLED
    if sweep.each == "process" and is_unique_label(value):
        return Choice([proc for proc in members if has_unique_label(proc, value)])
    if sweep.each == "session" and (sessions := _sessions(config, sweep, value)):
        choices = [choose(session, members, _agents(session, members, named), sweep.first) for session in sessions]
        notes = dict.fromkeys(choice.note for choice in choices if choice.note)
        return Choice([proc for choice in choices for proc in choice.procs], "; ".join(notes))
    note = f"nothing links this {sweep.each} to a part of the target, so this stops all that it selects"
    return Choice(list(members), note if members else "")


def _sessions(config: Config, sweep: Sweep, id: str) -> list[Session]:
    """One for each coding agent that it may belong to. Empty if it may belong to some other program."""
    if id in (UNLABELLED, POOLED):
        return []
    rule = config.rules.get(sweep.about.get("rule", ""))
    sources = [sweep.source] if sweep.source else rule.sources if rule else ()
    # OpenTelemetry names the service after the agent, as in claude-code or codex_exec.
    service = re.split("[-_]", sweep.labels.get("service", ""))[0]
    folder, sessions = sweep.labels.get("project"), []
    for source in map(config.sources.get, sources):
        if isinstance(source, AgentSettings):
            sessions.append(Session(id, source.format.program, folder, source.homes()))
        elif service in AGENTS:
            sessions.append(Session(id, service, folder))
        else:
            return []
    return sessions


def _agents(session: Session, members: Sequence[ProcessInfo], named: Sequence[ProcessInfo]) -> Sequence[ProcessInfo]:
    """If the target selects no agent that is known, then what it names is one under another name."""
    agents = {proc: agent_of(proc) for proc in members}
    return [proc for proc in members if agents[proc] == session.agent] if any(agents.values()) else named
