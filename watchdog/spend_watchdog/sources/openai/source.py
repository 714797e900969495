"""Polls an OpenAI organization's usage, in one-minute buckets."""

from collections.abc import Iterator
from functools import partial

from spend_watchdog.clients.http import HttpFailure
from spend_watchdog.clients.keys import KeySource
from spend_watchdog.clients.paging import every_page
from spend_watchdog.clients.prices import Pricer
from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.config.traits import Machine, Suggestion, suggest_provider
from spend_watchdog.config.values import SecretText, Url
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Poll, Reading, Source
from spend_watchdog.core.units import HOUR, MINUTE
from spend_watchdog.sources.base.buckets import Bucket, Range, read_series
from spend_watchdog.sources.base.named_keys import NamedKeys
from spend_watchdog.sources.openai.account import OpenAI
from spend_watchdog.sources.openai.usage import KINDS, UsagePage, charge_for

BASE_URL = "https://api.openai.com/v1"
_MAIN = "completions"
_TROUBLE = "rare kinds"
_RARE_EVERY = 5  # Polls, for a kind that has had no usage in the last hour.


class OpenAISettings(SourceSettings, KeySource):
    labels = ("key", "project", "model")
    measures = ("spend", "tokens", "calls")
    resolution = MINUTE
    vendors = frozenset({"openai"})
    providers = ("openai",)
    delay = 5 * MINUTE

    admin_key: SecretText
    base_url: Url = BASE_URL

    @classmethod
    def detect(cls, machine: Machine) -> Suggestion | None:
        return suggest_provider(machine, "admin_key", "OPENAI_ADMIN_KEY", ordinary="OPENAI_API_KEY")

    def account(self) -> OpenAI:
        return OpenAI(self.base_url, self.admin_key, deadline=min(30, max(10, self.every)))

    def build(self, config: Config) -> Source:
        return NamedKeys(OpenAISource(self, Pricer(config)), self, config)


class OpenAISource(Source):
    deadline = 10 * MINUTE  # Each request has its own, and a first read may be many pages.

    def __init__(self, settings: OpenAISettings, pricer: Pricer) -> None:
        self._settings = settings
        self._account = settings.account()
        self._pricer = pricer

    def read(self, poll: Poll) -> Reading:
        """Completions come first and alone, so that nothing about the rarer kinds can delay their verdict."""
        reading = Reading()
        trouble = poll.memo.get(_TROUBLE)
        resting = trouble and 0 <= poll.now - trouble["at"] < trouble["rest"]
        due = [kind for kind in KINDS if kind != _MAIN and not resting and self._is_due(kind, poll)]
        if poll.continued:
            self._read_rare(due, poll, reading)
        else:
            self._read_kind(_MAIN, poll, reading)
            reading.more, reading.error = bool(due), trouble and trouble["error"]
        return reading

    def _read_rare(self, due: list[str], poll: Poll, reading: Reading) -> None:
        """Their failures have a backoff of their own, which never slows the polls of completions."""
        rest = 0.0
        for kind in sorted(due, key=lambda kind: poll.memo.get(f"{kind} tried", 0)):
            reading.memo[f"{kind} tried"] = poll.now
            try:
                self._read_kind(kind, poll, reading)
            except Failure as failure:
                status = failure.status if isinstance(failure, HttpFailure) else None
                if status != 404:  # A kind that does not exist has no usage.
                    reading.error = f"{kind} usage is unread: {failure}"
                    if status in (None, 429):  # The others would fare no better.
                        rest = min(max(failure.retry_after, MINUTE), HOUR)
                        break
                    continue
            reading.memo[f"{kind} read"] = poll.now
        reading.memo[_TROUBLE] = {"at": poll.now, "rest": rest, "error": reading.error} if reading.error else None

    def _is_due(self, kind: str, poll: Poll) -> bool:
        every = self._settings.every
        pause = min(_RARE_EVERY * every, self._settings.lag / 3) - every / 2
        waited: float = abs(poll.now - poll.memo.get(f"{kind} read", 0))
        return waited >= pause or bool(poll.memo.get(kind, {}).get("active"))

    def _read_kind(self, kind: str, poll: Poll, reading: Reading) -> None:
        read_series(kind, partial(self._buckets, kind), poll, self._settings.lag, reading)

    def _buckets(self, kind: str, part: Range) -> Iterator[Bucket]:
        query = {
            "start_time": part.start,
            "bucket_width": part.width,
            "limit": part.limit,
            "group_by[]": KINDS[kind].group_by,
            **({"end_time": part.end} if part.end else {}),
        }

        def page(token: str | None) -> tuple[list[Bucket], bool, str | None]:
            answer = self._account.call("GET", f"organization/usage/{kind}", query | ({"page": token} if token else {}))
            parsed, buckets = answer.parsed(UsagePage), []
            for bucket in parsed.data:
                start, end = bucket.start_time, bucket.end_time
                priced = [charge_for(kind, row, start, end, self._pricer) for row in bucket.results]
                buckets.append(Bucket.of(start, end, priced, answer.date))
            return buckets, parsed.has_more, parsed.next_page

        return every_page("OpenAI", page)
