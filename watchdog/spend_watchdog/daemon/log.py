"""The daemon's log."""

import logging
import os
import queue
import threading
from contextlib import suppress

from spend_watchdog.core.text import masked, safe

_BACKLOG = 1000


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return safe(super().formatMessage(record), 8000)

    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))  # A traceback, too.


class _Unblocking(logging.Handler):
    """Writes from a thread, and drops what does not fit: a stalled pipe or terminal must not stall a stop."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(_BACKLOG)
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(self.format(record) + "\n")

    def flush(self) -> None:
        with self._lines.all_tasks_done:
            self._lines.all_tasks_done.wait_for(lambda: not self._lines.unfinished_tasks, timeout=0.5)

    def _write(self) -> None:
        while line := self._lines.get():
            # Not through sys.stderr, whose lock the interpreter needs in order to exit.
            with suppress(OSError):
                os.write(2, line.encode(errors="replace"))
            self._lines.task_done()


def log_to_stderr() -> None:
    """Ours alone: libraries log URLs, and a URL can be a secret."""
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "  # The journal adds its own.
    handler = _Unblocking()
    handler.setFormatter(_Formatter(stamp + "%(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("spend_watchdog")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
