"""Where `exec` speaks: on a terminal that the command may have taken over, and cannot give back once it is killed."""

import os
import termios
from contextlib import suppress
from typing import Any

import click

from spend_watchdog.core.text import safe

_STDIN, _STDERR = 0, 2
_LOCAL_MODES = 3  # In the list of a terminal's settings.
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_RESET = (
    # Leave the alternate screen. That moves the cursor to an old place even if that screen was not in use.
    f"{_SAVE_CURSOR}\x1b[?1049l{_RESTORE_CURSOR}"
    # Scroll the whole screen, and report keys plainly. The first of these moves the cursor.
    f"{_SAVE_CURSOR}\x1b[r\x1b[<9u\x1b[>4m{_RESTORE_CURSOR}"
    "\x1b[?1000;1002;1003;1004;1006;2004;2026;2031l"  # No mouse, focus, paste or theme reports, and no held output.
    "\x1b[?25h\x1b[0m"  # A visible cursor, and plain text.
)
_NEW_LAST_LINE = "\x1b[999B\r\n"


def in_foreground() -> bool:
    with suppress(OSError):
        return os.tcgetpgrp(_STDIN) == os.getpgrp()
    return False


class Terminal:
    def __init__(self) -> None:
        self._saved: list[Any] | None = None
        self._overdrawn: list[str] = []  # Said while a full-screen program was drawing, so perhaps never seen.

    def save(self) -> None:
        self._saved = _settings()

    def say(self, text: str) -> None:
        line = f"spend-watchdog: {safe(text)}"
        if self._is_taken_over() and os.isatty(_STDERR):
            self._overdrawn.append(text)
            line = f"\r\n{line}\r"  # In raw mode a line feed does not return to the margin.
        _write(line + "\n")

    def restore(self, *, killed: bool) -> None:
        """Call once the command is gone. One that has ended by itself may mean to leave the terminal changed."""
        if killed and self._saved and in_foreground():
            abandoned = self._is_taken_over()
            with suppress(termios.error):
                # Mouse and key reports that the command never read would be typed into the shell.
                termios.tcsetattr(_STDIN, termios.TCSAFLUSH if abandoned else termios.TCSANOW, self._saved)
            if os.isatty(_STDERR):
                # Even a program that tidies up on SIGTERM may leave the cursor in the middle of what it drew.
                _write(_RESET + _NEW_LAST_LINE if abandoned or self._overdrawn else _RESET)
        self._saved = None
        while self._overdrawn:
            self.say(self._overdrawn.pop(0))

    def _is_taken_over(self) -> bool:
        now = _settings()
        return bool(self._saved and now and now[_LOCAL_MODES] != self._saved[_LOCAL_MODES] and in_foreground())


def _settings() -> list[Any] | None:
    with suppress(termios.error):
        return termios.tcgetattr(_STDIN)
    return None


def _write(text: str) -> None:
    with suppress(OSError):  # A terminal that has gone is no reason to leave the agent running.
        click.echo(text, err=True, nl=False)
