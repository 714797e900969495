"""The one error that crosses from a source, target or channel to the engine, and on to the user."""

from spend_watchdog.core.text import safe


class Failure(Exception):
    """Something does not work, in words fit for an alert.

    `permanent` means that trying again cannot help, as with refused credentials.
    `retry_after` is how many seconds the peer asked to be left alone.
    `unsent` means that no request reached the peer, so none was paid for.
    """

    def __init__(self, reason: str, *, permanent: bool = False, retry_after: float = 0, unsent: bool = False) -> None:
        super().__init__(safe(reason))
        self.permanent = permanent
        self.retry_after = retry_after
        self.unsent = unsent


class Refusal(Exception):
    """The user asked for something that cannot be granted as asked. Nothing was changed."""
