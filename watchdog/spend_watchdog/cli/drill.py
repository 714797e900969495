import os
import sys
from contextlib import suppress
from pathlib import Path

import click
import psutil

from spend_watchdog.cli.common import config_option, load_config
from spend_watchdog.config import locations
from spend_watchdog.config.settings import Config
from spend_watchdog.core.ports import Finding
from spend_watchdog.core.text import safe
from spend_watchdog.diagnostics import drill, status
from spend_watchdog.install.identity import become_service
from spend_watchdog.store import folder

_HEADINGS = {"proven": ("Proven", "green"), "warning": ("Not proven", "yellow"), "fault": ("FAILED", "red")}


@click.command("drill")
@config_option
def command(path: Path | None) -> None:
    """Prove that the alerts arrive and the stops would work.

    It sends a marked test through every alert, so phones really ring, and waits for delivery. It kills
    dummy processes of its own, and tries each target as far as that is harmless. Under sudo, it runs with
    the rights of the installed service.

    \b
    Example:
      sudo spend-watchdog drill
    """
    become_service(locations.find_config(path), "drill")
    config = load_config(path, secrets=True)
    if config.alerts:
        click.echo(f"Sending a test through {', '.join(config.alerts)}, and waiting for delivery...\n")
    findings, gaps = drill.rehearse(config)
    findings += _other_user(config)
    snapshot = status.status(config)  # Only now, since the daemon may have been started a moment before.
    findings += drill.listening(config, snapshot)
    if snapshot.running:
        findings += [Finding("fault", f"source {name}: {s.error}") for name, s in snapshot.sources.items() if s.error]
        findings += [Finding("fault", fault) for fault in snapshot.faults]
    else:
        findings.append(
            Finding("warning", "sources: no daemon is reading them. `spend-watchdog check` reads each once")
        )
    for kind, (heading, colour) in _HEADINGS.items():
        if lines := [f"  {safe(finding.text)}" for finding in findings if finding.kind == kind]:
            click.echo("\n".join([click.style(heading, fg=colour, bold=True), *lines, ""]))
    failed = any(finding.kind == "fault" for finding in findings)
    reasons = drill.why_unarmed(config, snapshot) + (gaps if len(gaps) == len(drill.GAPS) else [])
    if reasons := reasons + (["what failed must be mended"] if failed else []):
        click.secho(f"The watchdog is NOT ARMED: {'; '.join(reasons)}.", fg="red", bold=True)
    elif gaps:
        click.secho(f"The watchdog is armed, but {gaps[0]}.", fg="yellow", bold=True)
    else:
        click.secho("The watchdog is armed.", fg="green", bold=True)
    sys.exit(int(failed))


def _other_user(config: Config) -> list[Finding]:
    with suppress(psutil.Error):
        pid = folder.daemon_pid(config.state_dir)
        if pid and (daemon := psutil.Process(pid)).uids().effective != os.geteuid():
            return [
                Finding("warning", f"the daemon's own rights: it runs as {daemon.username()}, and this drill does not")
            ]
    return []
