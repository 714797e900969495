from pathlib import Path

import click

from spend_watchdog.cli.common import config_option, load_config
from spend_watchdog.daemon.log import log_to_stderr
from spend_watchdog.daemon.service import Service


@click.command("run")
@click.option("--watch-config", is_flag=True, help="Reload the config whenever its file changes.")
@config_option
def command(watch_config: bool, path: Path | None) -> None:
    """Keep watch, in the foreground, logging to stderr.

    One daemon runs for each state_dir. SIGTERM or Ctrl-C ends it; open incidents are kept. SIGHUP reloads
    the config, and a bad file leaves the old one running.

    \b
    Example:
      spend-watchdog run -c config.yaml
    """
    config = load_config(path, secrets=True)
    log_to_stderr()
    Service(config, watch_config=watch_config).run()
