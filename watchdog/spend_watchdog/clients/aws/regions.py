"""Which regions there are, and one poll or sweep over all of them."""

import time
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from concurrent.futures import as_completed, wait
from contextlib import suppress
from functools import lru_cache
from typing import Generic, TypeVar

from spend_watchdog.clients.aws.account import AwsAccount
from spend_watchdog.clients.aws.fanout import GRACE, LONG_WAIT, Fanout
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.text import listed
from spend_watchdog.core.units import MINUTE
from spend_watchdog.host.threads import result_of, spawn

T = TypeVar("T")

_LIST_KEPT = 10 * MINUTE


class _Enabled:
    """The regions enabled for an account. Once it has a list, it never makes anyone wait for a newer one."""

    def __init__(self, account: AwsAccount) -> None:
        self._account = account
        self._names: list[str] = []
        self._asked = 0.0

    def names(self) -> list[str]:
        home = self._account.home()
        if not self._names:
            self._asked = time.monotonic()
            self._learn(home)
        elif time.monotonic() - self._asked > _LIST_KEPT:
            self._asked = time.monotonic()
            spawn(lambda: self._learn(home))
        return self._names

    def _learn(self, home: str) -> None:
        """Any region can give the list, so a second is asked if the home region is slow or fails."""
        asked = [spawn(lambda: self._ask(home))]
        wait(asked, GRACE)
        if isinstance(result_of(asked[0]), Failure) and not home.startswith(("cn-", "us-gov-", "eusc-")):
            asked.append(spawn(lambda: self._ask("us-west-2" if home == "us-east-1" else "us-east-1")))
        with suppress(TimeoutError):
            for future in as_completed(asked, LONG_WAIT):
                if not isinstance(names := result_of(future), Failure):
                    self._names = names
                    return
        failure = result_of(asked[0])
        raise Failure(
            f"cannot list the regions: {failure}", permanent=isinstance(failure, Failure) and failure.permanent
        )

    def _ask(self, region: str) -> list[str]:
        found = self._account.items("ec2:DescribeRegions", "Regions", region)
        if names := sorted(r["RegionName"] for r in found if r.get("OptInStatus") != "not-opted-in"):
            return names
        raise Failure("AWS names none")


_enabled = lru_cache(maxsize=64)(_Enabled)


class RegionScan(Generic[T]):
    """Visits the chosen regions, or all that are enabled, and keeps track of those it could not read."""

    def __init__(self, chosen: Sequence[str] | None, every: float) -> None:
        self._chosen = list(dict.fromkeys(chosen or ()))
        self._fanout: Fanout[str, T] = Fanout(timeout=every)
        self.regions: list[str] = []
        self.failures: dict[str, Failure] = {}
        self.pending: list[str] = []

    def visit(
        self,
        account: AwsAccount,
        work: Callable[[str], T],
        urgent: Callable[[str, T], bool],
        *,
        continued: bool = False,
    ) -> dict[str, T]:
        """With `continued`, only the regions that the last visit left `pending`. Raises if all have failed."""
        if not continued:
            account.home()  # Without credentials, say so once and not for each region.
            self.regions = self._chosen or _enabled(account).names()
            self.failures, self.pending = {}, self.regions
        found = self._fanout.ask(self.pending, work, urgent)
        self.failures |= found.failures
        self.pending = found.pending
        if len(self.failures) == len(self.regions):
            permanent = all(failure.permanent for failure in self.failures.values())
            raise Failure("; ".join(self.unread()), permanent=permanent)
        return found.answers

    def unread(self, besides: Container[str] = ()) -> list[str]:
        """A line for each cause, with the regions that it affects."""
        regions = defaultdict(list)
        for region, failure in sorted(self.failures.items()):
            if region not in besides:
                regions[str(failure)].append(region)
        return [f"{listed(names)} unread: {cause}" for cause, names in regions.items()]
