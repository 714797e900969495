import json
import os
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import click

from spend_watchdog.cli.common import config_option, load_config
from spend_watchdog.config import locations, variables
from spend_watchdog.config.document import Document
from spend_watchdog.config.values import Unset
from spend_watchdog.core.errors import Failure, Refusal
from spend_watchdog.core.text import safe
from spend_watchdog.engine import messages
from spend_watchdog.host.systemctl import Manager
from spend_watchdog.install import files, service
from spend_watchdog.install.steps import Plan


@click.command("install")
@config_option
@click.option("--user", is_flag=True, help="Under your own systemd, where an agent that runs as you can stop it.")
@click.option("--print", "only_print", is_flag=True, help="Show every step and file, and change nothing.")
@click.option("--remove", is_flag=True, help="Undo it. The config, credentials and history stay.")
def command(path: Path | None, user: bool, only_print: bool, remove: bool) -> None:
    """Set up the systemd service, and start it.

    The service gets a user of its own, and only the rights that this config needs. Run it again after
    adding a source, a target or a secret.

    \b
    Example:
      sudo spend-watchdog install -c config.yaml --print
      sudo spend-watchdog install -c config.yaml
    """
    if not only_print:
        _require_manager(user)
    if remove:
        plan = service.removal(Manager(user))
        _carry_out(plan, only_print)
        if not plan.steps:
            click.echo(f"Nothing to remove: there is no {'user' if user else 'system'} service.")
        return
    secrets = _secrets(load_config(path, secrets=False).path, user=user, ask=not only_print)
    config = load_config(path, secrets=not only_print)
    plan = (service.for_user if user else service.for_system)(config, secrets)
    if config.dry_run:
        plan.notes.append("the config is in dry-run, so nothing will be stopped")
    _carry_out(plan, only_print)
    if not only_print:
        drill = messages.command(config, "drill") if user else f"sudo {locations.NAME} drill"
        click.echo(f"\nThe service is running. To prove that it works: {drill}")


def _require_manager(user: bool) -> None:
    if not user and os.geteuid() != 0:
        raise Refusal("the system service takes root. Run this with sudo, or add --user")
    try:
        Manager(user).run("show", "--property=Version")
    except Failure as failure:
        raise Failure(
            f"systemd cannot be reached ({failure}). Have a supervisor start `{locations.NAME} run`"
        ) from None


def _secrets(path: Path | None, *, user: bool, ask: bool) -> dict[str, str]:
    """The value of each `${NAME}`. A service does not see this shell's variables, so they go into files."""
    assert path
    secrets = {}
    for name in dict.fromkeys(variables.REFERENCE.findall(json.dumps(Document(path).data))):
        if not user and os.path.exists(files.CREDENTIALS / name):
            with suppress(ValueError):  # As everywhere, a file comes before the environment.
                os.environ[name] = variables.fill(f"${{{name}}}", files.CREDENTIALS.parent, required=True)
        secrets[name] = variables.fill(f"${{{name}}}", path.parent, required=False)
        if isinstance(secrets[name], Unset) and ask and sys.stdin.isatty():
            secrets[name] = os.environ[name] = click.prompt(f"{name} (not shown)", hide_input=True).strip()
    return secrets


def _carry_out(plan: Plan, only_print: bool) -> None:
    if plan.obstacles and not only_print:
        raise Refusal("\n  ".join(["nothing was changed:", *plan.obstacles]))
    os.umask(0o022)  # polkit and the service's user must be able to enter the folders that are made.
    for step in plan.steps:
        click.echo(step.title)
        if only_print and step.text:
            click.echo(textwrap.indent(step.text, "    "))
        elif not only_print:
            try:
                step.do()
            except OSError as error:
                raise Failure(f"cannot {step.title}: {error.strerror}. Mend that, and run this again") from None
    for note in plan.notes:
        click.echo(f"note: {safe(note)}")
    for obstacle in plan.obstacles:
        click.secho(f"this would be refused: {safe(obstacle)}", fg="red")
