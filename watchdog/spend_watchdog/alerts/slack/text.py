"""Lines as Slack text, in which nothing is a mention or a link."""

from collections.abc import Sequence

from spend_watchdog.core.alerts import Alert

LONGEST = 3900  # Slack splits a longer text.
# All that Slack wants escaped. Importing `html` for it would cost an idle daemon half a megabyte.
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def render(alert: Alert, longest: int = LONGEST) -> str:
    return fitted(alert.lines(), longest, keep=len(alert.commands))


def fitted(lines: Sequence[str], longest: int = LONGEST, keep: int = 0) -> str:
    """Escaped, and cut by whole lines from the end. The last `keep` lines stay."""
    escaped = [line.translate(_ESCAPES) for line in lines]
    body, ending = escaped[: len(lines) - keep], escaped[len(lines) - keep :]
    cut: list[str] = []
    while len(body) > 1 and len("\n".join([*body, *cut, *ending])) > longest:
        body.pop()
        cut = ["(More in: spend-watchdog status)"]
    return "\n".join([*body, *cut, *ending])[:longest]
