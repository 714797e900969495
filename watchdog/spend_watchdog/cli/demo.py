import signal
import sys
import time

import click

from spend_watchdog.demo.show import Demo, Style

_LOOKS = {
    "step": ("", None),
    "spend": ("", "yellow"),
    "good": ("", "green"),
    "slack": ("Slack | ", "cyan"),
    "sms": ("SMS   | ", "magenta"),
}


@click.command("demo")
def command() -> None:
    """Watch a runaway agent get stopped. Needs no account.

    The real daemon guards real worker processes, against stand-ins for OpenAI, Slack and Twilio on this
    host's loopback. It touches only what it started, and leaves nothing behind.

    \b
    Example:
      spend-watchdog demo
    """
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # So that it still cleans up.
    began = time.monotonic()

    def say(style: Style, text: str) -> None:
        prefix, colour = _LOOKS[style]
        for index, line in enumerate(text.splitlines()):
            stamp = "" if index else f"{time.monotonic() - began:.1f}s"
            click.echo(f"{stamp:>5}  {click.style(prefix + line, fg=colour)}")

    Demo(say).run()
