"""From a file to a `Config`, or to every mistake in it at once."""

import re
import warnings
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, tzinfo
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import tzlocal
from pydantic import Field

from spend_watchdog.config import locations, variables
from spend_watchdog.config.document import Document
from spend_watchdog.config.registry import KINDS, settings_class
from spend_watchdog.config.rules import Mode, RuleSettings, dangling_names, fit_mistakes, rule_cautions, shape_mistakes
from spend_watchdog.config.settings import Config, ModelPrice, Part, Settings
from spend_watchdog.config.values import FilePath, PriceListUrl, SecretUrl, Text, Unset, Zone, suggestion, typed
from spend_watchdog.core.rules import Rule

Section = dict[str, Any]

_PRICE_LIST = "prices.json"


def _address(text: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port and parts.netloc == text and not re.search(r"[@\s]", text):
            return parts.hostname.encode("idna").decode(), parts.port
    raise ValueError("is not HOST:PORT, such as 127.0.0.1:9464")


class FileSettings(Settings):
    """The top level. Entries of the four sections are validated one by one, each by its own type."""

    sources: Annotated[Section, Field(min_length=1)]
    rules: Annotated[Section, Field(min_length=1)]
    targets: Section = Field(default_factory=dict)
    alerts: Section = Field(default_factory=dict)
    mode: Mode = "enforce"
    hostname: Text | None = None
    state_dir: FilePath | None = None
    timezone: Zone | None = None
    prices: dict[str, ModelPrice] = Field(default_factory=dict)
    update_prices: PriceListUrl = None
    heartbeat: SecretUrl | None = None
    metrics: Annotated[tuple[str, int] | None, typed(_address, lambda _: None)] = None


class _AlertsAndPrices(Settings):
    alerts: Section = Field(default_factory=dict)
    prices: dict[str, ModelPrice] = Field(default_factory=dict)
    update_prices: PriceListUrl = None
    hostname: Text | None = None
    state_dir: FilePath | None = None


def load(path: Path, *, secrets: bool = True, alerts: bool = True) -> Config:
    """With `secrets` False, a `${NAME}` that is not set matters only when its value is used.

    With `alerts` False, channels are not examined. That can be slow, and is no concern of a command that sends nothing.
    """
    modified = modified_at(path)
    document = Document(path, lambda text: variables.fill(text, path.absolute().parent, secrets))
    data = _top_level(document)
    if isinstance(data.get("state_dir"), Unset):
        document.complain(("state_dir",), f"{data['state_dir']} is not set, and every command needs this value")
    top = document.validate(FileSettings, data)
    sections = {key: _entries(document, key) for key in (*KINDS, "rules")}
    parts = {key: _parts(document, key, sections[key]) for key in KINDS}
    state_dir = (top and top.state_dir) or locations.usual_state_dir(path)
    config = Config(
        path=path.absolute(),
        modified=modified,
        state_dir=state_dir,
        rules={},
        prices=top.prices if top else {},
        update_prices=top.update_prices if top else None,
        price_list=state_dir / _PRICE_LIST if top and top.update_prices else None,
        zone=(top and top.timezone) or _host_zone(document),
        dry_run=bool(top and top.mode == "dry-run"),
        hostname=top.hostname if top else None,
        heartbeat=top.heartbeat if top else None,
        metrics=top.metrics if top else None,
        broken=frozenset((key, name) for key in KINDS for name in sections[key] if name not in parts[key]),
        sources=parts["sources"],
        targets=parts["targets"],
        alerts=parts["alerts"],
    )
    config = replace(config, rules=_rules(document, sections, config))
    cautions = list(locations.exposure(path))
    for key in KINDS:
        if alerts or key != "alerts":
            _note_mistakes(document, key, parts[key], config)
    document.finish()
    for rule in config.rules.values():
        cautions += rule_cautions(rule, config)
    for key in KINDS:
        cautions += [text for name, part in parts[key].items() for text in part.cautions(name, config)]
    stopped = {name for rule in config.rules.values() for name in rule.stop}
    cautions += [f"no rule stops target {name}" for name in config.targets if name not in stopped]
    return replace(config, cautions=tuple(cautions))


def load_for_exec(path: Path) -> Config:
    """A config with only alerts and prices in it. The other sections may be missing, and so may their secrets."""
    folder = path.absolute().parent
    document = Document(path, lambda text: variables.fill(text, folder, False))
    unused = FileSettings.model_fields.keys() - _AlertsAndPrices.model_fields.keys()
    data = {key: value for key, value in _top_level(document).items() if key not in unused}
    if isinstance(data.get("state_dir"), Unset):
        del data["state_dir"]  # It would only say where a newer price list is.
    top = document.validate(_AlertsAndPrices, data)
    entries = _entries(document, "alerts")
    alerts = _parts(document, "alerts", entries)
    for name in alerts:
        for key, value in entries[name].items():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Unset):
                    document.complain(("alerts", name, key), f"{item} is not set")
    _note_mistakes(document, "alerts", alerts, Config(path, folder, {}, {}, alerts=alerts))
    document.finish()
    assert top
    saved = (top.state_dir or locations.usual_state_dir(path)) / _PRICE_LIST if top.update_prices else None
    return Config(path, Path(), {}, {}, alerts=alerts, prices=top.prices, price_list=saved, hostname=top.hostname)


def modified_at(path: Path) -> float | None:
    with suppress(OSError):  # Reading it will say why.
        return path.stat().st_mtime
    return None


def _top_level(document: Document) -> Section:
    # A section whose entries are all commented out is an empty one. "x-" keys are a home for anchors.
    return {
        key: value
        for key, value in document.data.items()
        if not key.startswith("x-") and not (value is None and key in ("targets", "alerts", "prices"))
    }


def _note_mistakes(document: Document, key: str, parts: dict[str, Any], config: Config) -> None:
    for name, part in parts.items():
        for setting, message in part.mistakes(name, config):
            document.complain((key, name, setting) if setting else (key, name), message)


def _entries(document: Document, key: str) -> Section:
    section = document.data.get(key)
    if not isinstance(section, dict):
        return {}
    for name in section:
        if not name.strip() or not name.isprintable() or name.startswith("-") or "," in name or len(name) > 64:
            document.complain((key, name), "a name has 1 to 64 characters, no comma, and no - in front")
    return section


def _parts(document: Document, key: str, entries: Section) -> dict[str, Any]:
    parts: dict[str, Part] = {}
    kinds = list(KINDS[key])
    for name, entry in entries.items():
        if not isinstance(entry, dict):
            document.complain((key, name), "takes key: value lines, indented below it, starting with its type")
        elif not isinstance(entry.get("type"), str):
            hint = f'Did you mean "type: {name}"?' if name in kinds else f"Choose from: {', '.join(kinds)}."
            document.complain((key, name), f"needs a type. {hint}")
        elif (kind := re.sub(r"[\s_]+", "-", entry["type"].strip().lower())) not in kinds:
            document.complain((key, name, "type"), f'"{entry["type"]}" is unknown. {suggestion(kind, kinds)}')
        elif part := document.validate(settings_class(key, kind), {**entry, "type": kind}, (key, name)):
            parts[name] = part
    return parts


def _rules(document: Document, sections: dict[str, Section], config: Config) -> dict[str, Rule]:
    rules = {}
    names = {key: list(sections[key]) for key in KINDS}
    for name, entry in sections["rules"].items():
        settings = document.validate(RuleSettings, entry, ("rules", name))
        if not isinstance(entry, dict):
            continue
        mistakes = list(shape_mistakes(entry))
        if settings and not mistakes:
            rules[name] = settings.compile(name, config)
            mistakes += fit_mistakes(rules[name], config)
        elif not set(entry) <= set(RuleSettings.model_fields):
            # What seems to be missing is most likely the misspelt key, which is reported already.
            mistakes = [(place, message) for place, message in mistakes if place]
        for place, message in [*mistakes, *dangling_names(entry, names)]:
            document.complain(("rules", name, *place), message)
    return rules


def _host_zone(document: Document) -> tzinfo:
    warnings.filterwarnings("ignore", module="tzlocal")  # A host with no zone, such as a container, is on UTC.
    try:
        return tzlocal.get_localzone()
    except (LookupError, ValueError):
        if "timezone" not in document.data:
            document.complain(("timezone",), "is needed, since this host's own time zone has no known name")
        return UTC
