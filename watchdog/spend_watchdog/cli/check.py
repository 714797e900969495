import sys
from pathlib import Path

import click

from spend_watchdog.cli import display
from spend_watchdog.cli.common import config_option, json_option, load_config, print_json
from spend_watchdog.config import locations
from spend_watchdog.core.text import counted, listed
from spend_watchdog.diagnostics import check, status
from spend_watchdog.install.identity import become_service

_REMARKS = {"proven": "ok", "warning": "warning", "fault": "failing"}


@click.command("check")
@config_option
@click.option("--offline", is_flag=True, help="Only validate the config. Needs no secrets.")
@json_option
def command(path: Path | None, offline: bool, as_json: bool) -> None:
    """Try the config: what it reads, and what it would stop.

    It reads every source once, and shows each rule's value and what each target would stop. It changes
    nothing and sends nothing, and works beside a running daemon.

    \b
    Example:
      spend-watchdog check -c config.yaml
    """
    if not offline:
        become_service(locations.find_config(path), "check", *(["--json"] if as_json else []))
    config = load_config(path, secrets=not offline)
    if offline:
        if as_json:
            print_json(status.unread(config).public() | {"targets": {}})
        else:
            for caution in config.cautions:
                display.remark("warning", caution)
            parts = counted(len(config.sources), "source"), counted(len(config.rules), "rule")
            click.echo(f"{config.path} is valid: {' and '.join(parts)}" + (", in dry-run" if config.dry_run else ""))
        return
    snapshot, targets = check.check(config)
    failing = any(finding.kind == "fault" for target in targets.values() for finding in target.findings)
    if as_json:
        print_json(snapshot.public() | {"targets": {name: target.public() for name, target in targets.items()}})
    else:
        display.show(snapshot)
        if targets:
            click.secho("\nTargets", bold=True)
        for name, target in targets.items():
            click.echo(
                f"  {name}: {target.summary}" + (f": {listed(target.would_stop, 50)}" if target.would_stop else "")
            )
            for kind, text in target.findings:
                display.remark(_REMARKS[kind], text, indent="    ")
    sys.exit(snapshot.exit_status or int(failing))
