"""A YAML file as plain text values that remember their lines, and the mistakes found in it."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from spend_watchdog.config.values import Unquotable, Unset, suggestion
from spend_watchdog.core.text import safe

Place = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 20
_MAX_SHOWN = 100

_SYNTAX_HINTS = {
    "'\\t'": "a tab is not allowed here. Indent with spaces",
    "'`'": "a backtick is not allowed here. Remove the ``` lines that came with a copied example",
    "scanning an alias": 'a value that starts with * needs quotes, as in "*"',
    "but got '{'": 'inside [...] or {...}, a ${NAME} needs quotes: "${NAME}"',
    "unknown escape": "a backslash in double quotes starts an escape. Use single quotes",
    "mapping values are not allowed": "unexpected colon. Check the indentation and that a space follows "
    "each key's colon, on this line and the one above; a value that holds ': ' needs quotes",
    "single document": "a second YAML document starts here. Remove the ---",
}


class ConfigError(Exception):
    """Every mistake in a file, a line each."""


class Document:
    """Unlike a YAML loader, this types nothing: `050` and `+1202` reach their settings as typed."""

    def __init__(self, path: Path, fill: Callable[[str], str] = str) -> None:
        """`fill` may replace each scalar, or raise ValueError."""
        self.path = path
        self._fill = fill
        self._lines: dict[Place, int] = {}
        self._typed: dict[Place, str] = {}
        self._mistakes: dict[Place, list[str]] = {}
        self._size = 0
        root = self._parse()
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"{path}:1: " + ("expected lines of key: value" if root else "the file is empty"))
        self.data: dict[str, Any] = self._plain(root, ())

    def complain(self, place: Place, message: str) -> None:
        self._mistakes.setdefault(place, []).append(message.strip())

    def validate(self, model: type[Model], value: object, place: Place = ()) -> Model | None:
        """The settings at `place`, or None with their mistakes noted."""
        try:
            return model.model_validate(value, context={"folder": self.path.absolute().parent})
        except ValidationError as failed:
            errors = failed.errors(include_url=False)
        hints = " ".join(self._explain(model, place, e) for e in errors if e["type"] == "extra_forbidden")
        for error in errors:
            spot = self._as_typed((*place, *error["loc"]))
            misspelt = error["type"] == "missing" and f'mean "{spot[-1]}"' in hints
            if not misspelt and spot not in self._mistakes:
                self.complain(spot, self._explain(model, place, error))
        return None

    def finish(self) -> None:
        """Raise all that was noted, in the order of the file."""
        found = sorted(
            (self._line(place), f"{_dotted(place)}: {message}" if place else message)
            for place, messages in self._mistakes.items()
            for message in messages
        )
        lines = [safe(f"{self.path}:{line}: {text}") for line, text in found[:_MAX_SHOWN]]
        if len(found) > _MAX_SHOWN:
            lines.append(f"{self.path}: and {len(found) - _MAX_SHOWN:,} more mistakes")
        if lines:
            raise ConfigError("\n".join(lines))

    def _as_typed(self, place: Place) -> Place:
        """Without the index of a list for which one value stood."""
        kept: Place = ()
        for part in place:
            if not isinstance(part, int) or (*kept, part) in self._lines:
                kept = (*kept, part)
        return kept

    def _line(self, place: Place) -> int:
        while place and place not in self._lines:
            place = place[:-1]
        return self._lines.get(place, 1)

    def _parse(self) -> yaml.Node | None:
        try:
            with self.path.open("rb") as file:
                raw = file.read(MAX_BYTES + 1)
            if len(raw) > MAX_BYTES:
                raise ConfigError(f"{self.path}: the file is over the limit of 1 MB")
            node: yaml.Node | None = yaml.compose(raw, yaml.BaseLoader)
            return node
        except OSError as error:
            raise ConfigError(f"{self.path}: {error.strerror}") from None
        except RecursionError:
            raise ConfigError(f"{self.path}: nested more than {MAX_DEPTH} levels deep") from None
        except yaml.reader.ReaderError as error:
            line = raw[: error.position].count(b"\n") + 1
            raise ConfigError(f"{self.path}:{line}: not plain UTF-8 text. Save the file as UTF-8") from None
        except yaml.MarkedYAMLError as error:
            # The library's own message quotes the line, which may hold a secret.
            said = ", ".join(filter(None, (error.context, error.problem)))
            hint = next((hint for sign, hint in _SYNTAX_HINTS.items() if sign in said), f"not YAML: {said}")
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            if b"\xc2\xa0" in b"".join(raw.splitlines()[max(0, line - 2) : line]):
                hint = "this line or the one above has a no-break space, as copied text can. Type a plain one"
            raise ConfigError(safe(f"{self.path}:{line}: {hint}")) from None

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._size += 1
        where = f"{self.path}:{node.start_mark.line + 1}"
        if depth > MAX_DEPTH:
            raise ConfigError(f"{where}: nested more than {MAX_DEPTH} levels deep, or an alias holds itself")
        if self._size > MAX_VALUES:
            raise ConfigError(f"{where}: over the limit of {MAX_VALUES:,} values once aliases are expanded")

    def _plain(self, node: yaml.Node, place: Place) -> Any:
        self._count(node, len(place))
        if isinstance(node, yaml.MappingNode):
            plain = {}
            for name, (key, value) in self._entries(node, place, len(place)).items():
                self._lines[(*place, name)] = key.start_mark.line + 1
                plain[name] = self._plain(value, (*place, name))
            return plain
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._lines[(*place, index)] = item.start_mark.line + 1
            return [self._plain(item, (*place, index)) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        if not node.style and node.value in ("", "~", "null", "Null", "NULL"):
            return None
        self._typed[place] = node.value
        try:
            if node.value[:1] in ("\u201c", "\u201d", "\u2018") and not node.style:
                raise ValueError("starts with a curly quote. Use a straight one, or none")
            return self._fill(node.value)
        except ValueError as error:
            self.complain(place, str(error))
            return Unset(node.value)

    def _entries(self, node: yaml.Node, place: Place, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A map's keys and values, with `<<` merged in."""
        self._count(node, depth)
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        if not isinstance(node, yaml.MappingNode):
            self.complain(place, "<< takes an alias of a map")
            return own
        for key, value in node.value:
            self._count(key, depth)
            if not isinstance(key, yaml.ScalarNode):
                self.complain(place, "a key must be a plain name")
            elif key.value == "<<":
                for part in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._entries(part, place, depth + 1) | merged
            else:
                if key.value in own:
                    first = own[key.value][0].start_mark.line + 1
                    self.complain((*place, key.value), f"is repeated: it is also on line {first}. Keep one")
                own[key.value] = key, value
        return merged | own

    def _explain(self, model: type[BaseModel], place: Place, error: Mapping[str, Any]) -> str:
        kind, inner = error["type"], error["loc"]
        if kind == "missing":
            return "is required"
        if kind == "extra_forbidden":
            if str(inner[-1])[:1].isdigit():
                return "unknown key. Inside {...}, a number with a comma needs quotes"
            return f"unknown key. {suggestion(str(inner[-1]), _keys_at(model, inner[:-1]))}"
        if kind == "too_short":
            return "needs at least one"
        if kind in ("dict_type", "model_type"):
            return "takes key: value lines, indented below it, with a space after each colon"
        cause = error.get("ctx", {}).get("error")
        if cause is None:
            return str(error["msg"])
        typed = self._typed.get(self._as_typed((*place, *inner)))
        # The text as typed is quoted, never what a ${NAME} put in its place.
        return f'"{safe(typed, 60)}" {cause}' if typed and not isinstance(cause, Unquotable) else str(cause)


def _dotted(place: Place) -> str:
    # With a slip in its colon, "key: value" is all one key, and the value may be a secret.
    names = (
        f"[{part}]" if isinstance(part, int) else "." + safe(re.split(r"[:=]| (?=\S{12})", part)[0], 60)
        for part in place
    )
    return "".join(names).removeprefix(".")


def _keys_at(model: type[BaseModel], inner: Place) -> list[str]:
    for part in inner:
        if part in model.model_fields:
            model = next(_models_in(model.model_fields[str(part)].annotation), model)
    return [field.alias or name for name, field in model.model_fields.items()]


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
