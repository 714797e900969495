"""Values as people type them. YAML hands every scalar over as text, and each type here reads its own."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from decimal import Decimal
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, TypeVar
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, available_timezones

from pydantic import BeforeValidator, PlainValidator, ValidationInfo, WithJsonSchema

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.text import MASK, conceal
from spend_watchdog.core.units import DAY, DOLLAR, HOUR, MINUTE, micros

T = TypeVar("T")

PRICE_LIST_URL = "https://genai-prices.pydantic.dev/v1/prices"

LARGEST_NUMBER = 10**12
LONGEST_DURATION = 366 * DAY


class Unset(str):
    """Text with a `${NAME}` that has no value here, which commands that contact no service accept."""


class Unquotable(ValueError):
    """A mistake whose message must not be followed by the value."""


@dataclass(frozen=True)
class Secret:
    _value: str = field(repr=False)

    def __str__(self) -> str:
        return MASK

    def reveal(self) -> str:
        if isinstance(self._value, Unset):
            raise Failure(f"{self._value} is not set", permanent=True)
        return self._value


def suggestion(word: str, known: Mapping[str, object] | list[str] | tuple[str, ...]) -> str:
    """A sentence to follow "no such thing"."""
    by_lower = {name.lower(): name for name in known}
    if close := get_close_matches(word.lower(), by_lower, n=1):
        return f'Did you mean "{by_lower[close[0]]}"?'
    return f"Choose from: {', '.join(known)}." if 0 < len(known) <= 20 else ""


def scalar(value: object) -> str:
    if value is None:
        raise Unquotable("has no value (text after a # is a comment unless it is in quotes)")
    if not isinstance(value, str):
        raise Unquotable("takes a single value, not a list or a map")
    if not value.strip():
        raise Unquotable("is empty")
    return value if isinstance(value, Unset) else value.strip()


def typed(parse: Callable[[str], T], unset: Callable[[str], T] | None = None) -> PlainValidator:
    """A validator that reads text with `parse`. `unset` makes a stand-in for a missing `${NAME}`."""

    def validate(value: object) -> T:
        text = scalar(value)
        if not isinstance(text, Unset):
            return parse(text)
        if unset is None:
            raise Unquotable(f"{text} is not set, and every command needs this value")
        return unset(text)

    return PlainValidator(validate, json_schema_input_type=str | float)


def choice(*words: str, **synonyms: str) -> PlainValidator:
    """One of `words`, in any case and with `_` or a space for `-`."""

    def validate(value: object) -> str:
        word = re.sub(r"[\s_]+", "-", scalar(value).lower())
        word = synonyms.get(word, word)
        if word not in words:
            raise ValueError(f"is not a choice here. {suggestion(word, words)}")
        return word

    return PlainValidator(
        validate, json_schema_input_type=Annotated[str, WithJsonSchema({"enum": words, "synonyms": list(synonyms)})]
    )


def _number(text: str) -> Decimal:
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?|[1-9]\d{0,2}([ _\xa0\u202f]\d{3})+(\.\d+)?", text):
        text = re.sub(r"[,\s_]", "", text)
    if re.fullmatch(r"[\d.]+,\d+", text):
        raise ValueError("has a comma that is not a thousands separator. Write decimals with a point: 12.50")
    if text.startswith("-"):
        raise ValueError("is negative")
    match = re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})? ?(k|m|million)?", text, re.I | re.ASCII)
    if not match:
        raise ValueError("is not a number")
    number = Decimal(match[1] + (match[2] or "")) * {"": 1, "k": 1000, "m": 10**6}[(match[3] or "")[:1].lower()]
    if number > LARGEST_NUMBER:
        raise ValueError(f"is over {LARGEST_NUMBER:,}")
    return number


def parse_price(text: str) -> Decimal:
    """Dollars, where zero is allowed."""
    if re.search(r"[€£¥₹₩₽]|\b(eur|euros?|gbp|jpy|cad|aud|chf|inr|cny)\b|\b[ac]\$", text, re.I):
        raise ValueError("is not in US dollars, the only currency that providers report")
    return _number(re.sub(r"^(-?)(us\$|usd|\$)\s*|\s*(usd|dollars?|\$)$", r"\1", text, flags=re.I))


def parse_money(text: str) -> int:
    if match := re.fullmatch(r"\D*([1-9]\d{0,2})\.(\d00)\D*", text):
        whole, rest = match.groups()
        raise ValueError(f"could mean {whole}{rest} or {whole}.{rest[:2]} dollars. Write one of those")
    if (amount := micros(parse_price(text))) <= 0:
        raise ValueError(f"must be more than zero (at least ${1 / DOLLAR:f})")
    return amount


def parse_count(text: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text):
        raise ValueError("has a point where a whole number is needed. Write thousands as 500,000")
    number = _number(text)
    if number < 1 or number % 1:
        raise ValueError("must be a whole number, at least 1")
    return int(number)


_SECONDS = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), MINUTE),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), HOUR),
    **dict.fromkeys(("d", "day", "days"), DAY),
    **dict.fromkeys(("w", "wk", "week", "weeks"), 7 * DAY),
}
_PART = r"(\d{1,12}(?:\.\d{1,9})?) ?([a-z]+)(?:,? |)"


def parse_duration(text: str) -> float:
    text = " ".join(text.lower().split())
    if text == "0":
        return 0
    if re.fullmatch(r"\d+(\.\d+)?", text):
        raise ValueError(f"needs a unit, such as {text}s, {text}m or {text}h")
    parts = re.findall(_PART, text) if re.fullmatch(f"(?:{_PART}){{1,6}}", text) else []
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError("is not a duration such as 30s, 10m, 1h30m or 7d")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds > LONGEST_DURATION:
        raise ValueError("is over the longest duration, 366d")
    return seconds


def parse_interval(text: str) -> float:
    if (seconds := parse_duration(text)) < 1:
        raise ValueError("must be 1s or more")
    return seconds


def parse_rate(text: str) -> int:
    """Micro-dollars an hour."""
    match = re.fullmatch(r"(.+?)(?:/| per | an? )\s*([a-z]+)", text, re.I)
    if not match or match[2].lower() not in _SECONDS:
        raise ValueError("is not a rate such as $20/h")
    return max(1, round(parse_money(match[1].strip()) * HOUR / _SECONDS[match[2].lower()]))


def _percent(text: str) -> float:
    number = _number(text.removesuffix("%").strip())
    if 0 < number < 1 and not text.endswith("%"):
        raise ValueError(f"could mean {number}% or {float(number * 100):g}%. Write it with the % sign")
    if not 0 < number < 100:
        raise ValueError("must be between 0% and 100%")
    return float(number)


def _flag(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError("must be true or false")
    return text.lower() in ("true", "yes", "on")


def _phone(text: str) -> str:
    # The (0) of "+44 (0)20 ..." is dialled only from inside the country.
    digits = re.sub(r"\(0\)|[\s().\u2010-\u2015\u202a-\u202e-]", "", text)
    if not digits.startswith("+"):
        raise ValueError("needs a + and the country code, as in +12025550123")
    if not re.fullmatch(r"\+[1-9][0-9]{6,14}", digits):
        raise ValueError("is not a phone number such as +12025550123")
    return digits


@cache  # Listing the zones takes longer than all the rest of a config.
def _zone(text: str) -> tzinfo:
    known = {name.lower(): name for name in available_timezones()}
    if name := known.get(text.lower().replace(" ", "_")):
        return ZoneInfo(name)
    cities = [name for name in known.values() if name.lower().endswith("/" + text.lower().replace(" ", "_"))]
    hint = f'Did you mean "{cities[0]}"?' if cities else suggestion(text, list(known.values()))
    raise ValueError(f"is not a time zone such as Europe/Berlin. {hint}")


def _url(text: str) -> str:
    try:
        parts = urlsplit(text)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or re.search(r"\s", text):
        raise Unquotable("is not a URL that starts with https:// or http://")
    conceal(parts.password or "")
    return text


def _price_list_url(text: str) -> str | None:
    if "://" in text:
        return _url(text)
    try:
        return PRICE_LIST_URL if _flag(text) else None
    except ValueError:
        raise Unquotable("must be true, false or the URL of a price list") from None


def _secret(text: str) -> Secret:
    if re.fullmatch(r"\$[A-Z_][A-Z0-9_]*", text):
        raise Unquotable(f"needs braces to be read from outside: ${{{text[1:]}}}")
    if not re.fullmatch(r"[!-~]+", text):
        raise Unquotable("holds a space, a line break or a character outside ASCII. Check how it was pasted")
    conceal(text)
    return Secret(text)


def _secret_url(text: str) -> Secret:
    secret = _secret(text)
    # Libraries quote the path alone in their errors, and the path is the secret.
    conceal(urlsplit(_url(text)).path if len(urlsplit(text).path) > 12 else text)
    return secret


def _path(value: object, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    try:
        return folder / Path(scalar(value)).expanduser()
    except RuntimeError:
        raise ValueError("starts at the home folder of a user who does not exist") from None


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _as_comma_list(value: object) -> object:
    return value.split(",") if type(value) is str else _as_list(value)


Text = Annotated[str, typed(str, str)]
Flag = Annotated[bool, typed(_flag)]
Money = Annotated[int, typed(parse_money)]
Price = Annotated[Decimal, typed(parse_price)]
Rate = Annotated[int, typed(parse_rate)]
Count = Annotated[int, typed(parse_count)]
Percent = Annotated[float, typed(_percent)]
Duration = Annotated[float, typed(parse_duration)]
Interval = Annotated[float, typed(parse_interval)]
Phone = Annotated[str, typed(_phone, str)]
Zone = Annotated[tzinfo, typed(_zone)]
Url = Annotated[str, typed(_url, str)]
PriceListUrl = Annotated[str | None, typed(_price_list_url, str)]
SecretText = Annotated[Secret, typed(_secret, Secret)]
SecretUrl = Annotated[Secret, typed(_secret_url, Secret)]
FilePath = Annotated[Path, PlainValidator(_path, json_schema_input_type=str)]

# Wherever a list is expected, one value will do. `Words` also splits "a, b", for values without commas.
Many = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
Words = Annotated[tuple[T, ...], BeforeValidator(_as_comma_list)]
