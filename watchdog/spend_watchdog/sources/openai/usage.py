"""The rows of OpenAI's usage reports, and what each costs. Moderation is free."""

from typing import Annotated, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field

from spend_watchdog.clients.prices import Cost, Pricer
from spend_watchdog.clients.usage.fields import FREE, UNPRICED, Table, counts_in, tier
from spend_watchdog.clients.usage.report import unpriced
from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Notice
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import DAY, dollars
from spend_watchdog.core.usage import Usage
from spend_watchdog.sources.base.buckets import PricedRow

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


class _Bucket(BaseModel):
    start_time: int
    end_time: int
    results: list[Row]


class UsagePage(BaseModel):
    data: list[_Bucket]
    has_more: bool
    next_page: str | None = None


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
