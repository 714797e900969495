"""Shows on stderr how far a source has been read."""

import sys

import click

from spend_watchdog.core.text import safe


class ProgressLine:
    """In a terminal, one line that is rewritten. Elsewhere, a line for each quarter."""

    def __init__(self) -> None:
        self._shown = ""

    def __call__(self, source: str, share: float) -> None:
        step = 1 if sys.stderr.isatty() else 25
        text = f"Reading the history of {safe(source)}: {int(share * 100) // step * step}%"
        if text != self._shown:
            self._shown = text
            click.echo(f"\r{text}" if step == 1 else text, nl=step != 1 or share >= 1, err=True)
