"""`type: openai`: the organization's usage, in one-minute buckets, and its keys. Moderation is free.

The admin API is called over plain HTTP: the SDK would cost 40 MiB. It has no switch for a key, so `disable` is a
spend limit of one cent a month.
"""

import time
from collections.abc import Collection, Iterator
from functools import partial
from typing import Annotated, Generic, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, Field

from spend_watchdog.clients.http import HttpFailure
from spend_watchdog.clients.keys import Key, KeyAccount, KeySource, Listing, gathered, segment
from spend_watchdog.clients.paging import every_page
from spend_watchdog.clients.prices import Cost, Pricer
from spend_watchdog.clients.usage.fields import FREE, UNPRICED, Table, counts_in, tier
from spend_watchdog.clients.usage.report import unpriced
from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.config.traits import Machine, Suggestion, suggest_provider
from spend_watchdog.config.values import SecretText, Url
from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding, Notice, Poll, Reading, Source
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import DAY, HOUR, MINUTE, dollars
from spend_watchdog.core.usage import Usage
from spend_watchdog.sources.base.buckets import Bucket, PricedRow, Range, read_series
from spend_watchdog.sources.base.named_keys import NamedKeys

BASE_URL = "https://api.openai.com/v1"
_ONE_CENT = 1
_IN_USE = 10 * MINUTE


class _Named(BaseModel):
    id: str
    name: str | None = None


class _Enforcement(BaseModel):
    status: str


class _Limit(BaseModel):
    threshold_amount: int
    enforcement: _Enforcement | None = None


class _Key(_Named):
    redacted_value: str | None = None
    status: str | None = None
    last_used_at: float | None = None
    spend_limit: _Limit | None = None


Item = TypeVar("Item", bound=_Named)


class _Page(BaseModel, Generic[Item]):
    data: list[Item]
    has_more: bool | None = None


class OpenAI(KeyAccount):
    peer = "OpenAI"
    id_form = r"key_\S+"
    lists_all_that_spend = False  # Only a project's keys can be listed, and a person's own are in none.
    advice = "admin_key must be an admin key, sk-admin-..."

    def keys(self) -> Listing:
        def of(project: str) -> list[Key]:
            # Left out, this filter hides the keys of people who have left the project.
            listed = self._list(_Page[_Key], _path(project), owner_project_access="any")
            return [_key(key, project, now) for key, now in listed]

        projects, problems = self._projects()
        listing = gathered(of, {f"project {project}": project for project in projects})
        return Listing(listing.keys, problems + listing.problems)

    def among(self, ids: Collection[str]) -> Listing:
        return self.keys()  # Only a listing tells which project a key is in.

    def key(self, id: str, project: str = "") -> Key | None:
        answer = self.get(_path(project, id), {"include_disabled": True})
        return answer and _key(answer.parsed(_Key), project, answer.date)

    def current(self, id: str, project: str = "") -> Key | None:
        return self.key(id, project)  # A listing goes on showing a deleted key for a while.

    def disable(self, key: Key) -> None:
        self.restore(key, _ONE_CENT)

    def restore(self, key: Key, setting: bool | int | str | None) -> None:
        limit = None if setting is None else {"threshold_amount": setting, "currency": "USD", "interval": "month"}
        self.call("POST", _path(key.project, key.id), body={"spend_limit": limit})

    def delete(self, key: Key) -> None:
        try:
            self.call("DELETE", _path(key.project, key.id))
        except HttpFailure as failure:
            if failure.status != 400:
                raise
            raise HttpFailure(f"{failure} (if it is a service account's key, use action: disable)", 400) from None

    def prove_power(self) -> Finding:
        """An admin key may be read-only, and nothing shows that but a write: an empty one, to no real key."""
        projects, _ = self._projects()
        try:
            self.call("POST", _path(min(projects, default="none"), "key_spend_watchdog_check"), body={})
        except HttpFailure as failure:
            if failure.permanent:
                return Finding("fault", f"admin_key can read but not stop. Give it write access to keys: {failure}")
            if failure.status != 404:
                return Finding("warning", f"whether admin_key may change keys is unproven: {failure}")
        return super().prove_power()

    def _projects(self) -> tuple[list[str], list[str]]:
        """Their ids, and any problem. If they cannot be listed, those that have been spending can still be stopped."""
        try:
            return [project.id for project, _ in self._list(_Page[_Named], "organization/projects")], []
        except HttpFailure as failure:
            if failure.status not in (403, 404):
                raise
            query = {
                "start_time": int(time.time() - 30 * DAY),
                "bucket_width": "1d",
                "limit": 31,
                "group_by[]": "project_id",
            }
            days = self.call("GET", "organization/usage/completions", query).parsed(_UsagePage).data
            if not (projects := {row.project_id for day in days for row in day.results if row.project_id}):
                raise
            return sorted(projects), [f"projects with no recent usage are unread: {failure}"]

    def _list(self, model: type[_Page[Item]], path: str, **query: str) -> Iterator[tuple[Item, float | None]]:
        """Each item, with the provider's clock."""

        def page(after: str | None) -> tuple[list[tuple[Item, float | None]], bool, str | None]:
            answer = self.call("GET", path, {"limit": 100, **query, **({"after": after} if after else {})})
            items = (parsed := answer.parsed(model)).data
            return [(item, answer.date) for item in items], bool(parsed.has_more), items[-1].id if items else None

        return every_page(self.peer, page)


def _path(project: str, key: str | None = None) -> str:
    return f"organization/projects/{segment(project)}/api_keys" + (f"/{segment(key)}" if key else "")


def _key(key: _Key, project: str, now: float | None) -> Key:
    limit = key.spend_limit
    capped = limit is not None and limit.threshold_amount <= _ONE_CENT
    lax = capped and limit is not None and limit.enforcement is not None and limit.enforcement.status != "enforcing"
    # The limit of an idle key is not enforced until it has spent its cent. That of a busy one must be.
    busy = (key.last_used_at or 0) > (now or time.time()) - _IN_USE
    return Key(
        key.id,
        key.name or "",
        hint=key.redacted_value or "",
        project=project,
        setting=limit.threshold_amount if limit else None,
        disabled=capped and not (lax and busy),
        dead=key.status == "inactive",
        caveat="its limit is one cent, but OpenAI does not enforce it yet" if lax else "",
    )


# List prices in micro-dollars, for what genai-prices does not cover.
_IMAGE = {"dall-e-2": 20_000, "dall-e-3": 120_000}  # At their dearest size and quality.
_OTHER_IMAGE = 250_000
_FILE_SEARCH = 2_500
_CODE_SESSION = 30_000
_GIGABYTE_DAY = 100_000

_Count = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(lambda value: value or 0)]


class Row(BaseModel, extra="allow"):
    project_id: str | None = None
    api_key_id: str | None = None
    model: str | None = None
    batch: bool | None = None
    service_tier: str | None = None
    num_model_requests: _Count = 0
    input_tokens: _Count = 0
    input_cached_tokens: _Count = 0
    input_cache_write_tokens: _Count = 0
    input_audio_tokens: _Count = 0
    input_image_tokens: _Count = 0
    input_cached_audio_tokens: _Count = 0
    input_cached_image_tokens: _Count = 0
    output_tokens: _Count = 0
    output_audio_tokens: _Count = 0
    output_image_tokens: _Count = 0
    images: _Count = 0
    characters: _Count = 0
    seconds: _Count = 0
    num_requests: _Count = 0
    num_sessions: _Count = 0
    usage_bytes: _Count = 0


OTHER_FIELDS: Table = {
    "input_cache_write_12h_tokens": UNPRICED,
    # What is left of a total once its dearer parts are taken out.
    **dict.fromkeys(("input_uncached_tokens", "input_cache_write_30m_tokens"), FREE),
    **dict.fromkeys(("input_text_tokens", "input_cached_text_tokens", "output_text_tokens"), FREE),
    # Names that the rows are not grouped by.
    **dict.fromkeys(("object", "user_id", "vector_store_id", "api_source", "source"), FREE),
    **dict.fromkeys(("size", "context_level", "completion_window"), FREE),
}


def _tokens(row: Row) -> Usage:
    counts = {
        "input_tokens": row.input_tokens,
        "cache_read_tokens": row.input_cached_tokens,
        "cache_write_tokens": row.input_cache_write_tokens,
        # OpenAI's audio and image counts leave out cached tokens; genai-prices' include them.
        "input_audio_tokens": row.input_audio_tokens + row.input_cached_audio_tokens,
        "input_image_tokens": row.input_image_tokens + row.input_cached_image_tokens,
        "cache_audio_read_tokens": row.input_cached_audio_tokens,
        "cache_image_read_tokens": row.input_cached_image_tokens,
        "output_tokens": row.output_tokens,
        "output_audio_tokens": row.output_audio_tokens,
        "output_image_tokens": row.output_image_tokens,
    }
    # Priced as one request, a minute of ordinary calls would get the long-context rate.
    mean = row.input_tokens / row.num_model_requests if row.num_model_requests else 0
    return Usage(row.model, counts, "openai", tier("batch" if row.batch else row.service_tier), mean)


def _cost(kind: str, row: Row, start: int, end: int, pricer: Pricer) -> Cost:
    def listed(**counts: int) -> Cost:
        return pricer.cost([Usage(row.model, counts, "openai")], start)

    match kind:
        case "audio_speeches":
            return listed(input_characters=row.characters)
        case "audio_transcriptions":
            return listed(audio_seconds=row.seconds, input_audio_seconds=row.seconds)
        case "web_search_calls":
            return Cost(listed(web_searches=row.num_requests).usd)
        case "images":
            each = _IMAGE.get(row.model or "", _OTHER_IMAGE)
            return _flat(row.images, each, f"{safe(row.model or 'generated', 100)} images")
        case "code_interpreter_sessions":
            return _flat(row.num_sessions, _CODE_SESSION, "code interpreter sessions")
        case "file_search_calls":
            return Cost(row.num_requests * _FILE_SEARCH)
        case "vector_stores":
            return Cost(round(row.usage_bytes / 2**30 * _GIGABYTE_DAY * (end - start) / DAY))
    return pricer.cost([_tokens(row)], start)


def _flat(count: int, each: int, what: str) -> Cost:
    text = f"OpenAI reports too little to price {what}, so as an estimate each counts {dollars(each)}"
    return Cost(count * each, (Notice(f"price {what}", text),) if count else ())


class Kind(NamedTuple):
    quantity: str  # The field that every row must have.
    group_by: tuple[str, ...]
    is_call: bool = True  # A tool's use is part of a call that `completions` has counted.


_BY_MODEL = ("project_id", "api_key_id", "model")
KINDS = {
    "completions": Kind("input_tokens", (*_BY_MODEL, "batch", "service_tier")),
    "decisions": Kind("input_tokens", (*_BY_MODEL, "batch", "service_tier")),
    "embeddings": Kind("input_tokens", _BY_MODEL),
    "images": Kind("images", _BY_MODEL),
    "audio_speeches": Kind("characters", _BY_MODEL),
    "audio_transcriptions": Kind("seconds", _BY_MODEL),
    "web_search_calls": Kind("num_requests", _BY_MODEL, is_call=False),
    "file_search_calls": Kind("num_requests", ("project_id", "api_key_id"), is_call=False),
    "code_interpreter_sessions": Kind("num_sessions", ("project_id",), is_call=False),
    "vector_stores": Kind("usage_bytes", ("project_id",), is_call=False),
}


def charge_for(name: str, row: Row, start: int, end: int, pricer: Pricer) -> PricedRow:
    kind = KINDS[name]
    if kind.quantity not in row.model_fields_set:
        raise Failure(f"OpenAI answered in an unexpected form: a row of {name} has no {kind.quantity}")
    cost = _cost(name, row, start, end, pricer)
    unknown: list[str] = []
    counts_in(row.model_extra, OTHER_FIELDS, name, unknown)
    charge = Charge(
        id=safe(f"{row.project_id}/{row.api_key_id}/{row.model}/{row.batch}/{row.service_tier}"),
        start=start,
        end=end,
        usd=cost.usd,
        tokens=row.input_tokens + row.output_tokens,
        calls=row.num_model_requests if kind.is_call else 0,
        labels=labels(key=row.api_key_id, project=row.project_id, model=row.model),
        estimated=bool(cost.guesses),
        usage=cost.usage,
    )
    return charge, cost.guesses + unpriced(unknown)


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


class _Bucket(BaseModel):
    start_time: int
    end_time: int
    results: list[Row]


class _UsagePage(BaseModel):
    data: list[_Bucket]
    has_more: bool
    next_page: str | None = None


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
            parsed, buckets = answer.parsed(_UsagePage), []
            for bucket in parsed.data:
                start, end = bucket.start_time, bucket.end_time
                priced = [charge_for(kind, row, start, end, self._pricer) for row in bucket.results]
                buckets.append(Bucket.of(start, end, priced, answer.date))
            return buckets, parsed.has_more, parsed.next_page

        return every_page("OpenAI", page)
