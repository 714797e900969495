"""One bad line in a log is a warning. Nothing but bad lines is blindness, which must not read as $0."""

from spend_watchdog.core.ports import Notice, Poll, Reading

_MEMO = "understanding"
_TOO_MANY = {False: 2, True: 50}  # Bad lines in a row: at the start, and once a line has been good.


class Junk:
    """Counts bad lines since the last good one, across polls and restarts."""

    def __init__(self, poll: Poll, reading: Reading) -> None:
        self._reading = reading
        self._notices: dict[str, Notice] = {}
        self._understood, self._run, self._why = poll.memo.get(_MEMO, (False, 0, ""))

    def good(self) -> None:
        self._understood, self._run, self._why = True, 0, ""

    def bad(self, notice: Notice) -> None:
        self._run, self._why = self._run + 1, notice.text
        self._notices[notice.key] = notice

    def close(self) -> None:
        reading = self._reading
        reading.notices += self._notices.values()
        reading.memo[_MEMO] = [self._understood, self._run, self._why]
        if self._run >= _TOO_MANY[self._understood]:
            reading.sound, reading.error = False, f"none of the last {self._run:,} lines could be read; {self._why}"
