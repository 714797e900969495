"""The config's JSON Schema, for editors. To renew the shipped file:

python -m tools.schema > deploy/config.schema.json
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from spend_watchdog.config.load import FileSettings
from spend_watchdog.config.registry import KINDS, settings_class
from spend_watchdog.config.rules import RuleSettings

# The loader reads every scalar as text, whatever type an editor's YAML parser gives it.
_SCALAR = {"type": ["string", "number", "boolean"]}


class _AsTyped(GenerateJsonSchema):
    """Describes what people write, not the values that it becomes."""

    def function_plain_schema(self, schema: core_schema.PlainValidatorFunctionSchema) -> JsonSchemaValue:
        given = super().function_plain_schema(schema)
        return _choice(given["enum"], given.get("synonyms", ())) if "enum" in given else dict(_SCALAR)

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        item = super().tuple_schema(schema)["items"]
        return {"anyOf": [item, {"type": "array", "items": item}]}

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])  # A key with no value is a mistake.

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])  # An editor would fill in 60 for 1m.

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described = super().model_schema(schema)
        return {key: value for key, value in described.items() if key not in ("title", "description")}


def generate() -> str:
    top = _of(FileSettings)
    definitions, keys = top.setdefault("$defs", {}), top["properties"]
    keys["rules"]["additionalProperties"] = _of(RuleSettings)
    for section, kinds in KINDS.items():
        cases = []
        for kind in kinds:
            settings = _of(settings_class(section, kind))
            definitions |= settings.pop("$defs", {})
            is_kind = {"properties": {"type": {"pattern": f"^{_spellings(kind)}$"}}, "required": ["type"]}
            cases.append({"if": is_kind, "then": settings})
        entry = {"type": "object", "required": ["type"], "properties": {"type": _choice(kinds)}, "allOf": cases}
        keys[section]["additionalProperties"] = entry
    for section in ("targets", "alerts", "prices"):
        keys[section]["type"] = ["object", "null"]  # All its entries may be commented out.
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "spend-watchdog config"}
    text = json.dumps(head | top | {"patternProperties": {"^x-": {}}}, indent=2)
    # Each scalar on one line, which halves the file.
    return re.sub(r'\{\s+"type": \[[^]]+\]\s+\}', lambda match: json.dumps(json.loads(match[0])), text) + "\n"


def _of(settings: type[BaseModel]) -> dict[str, Any]:
    return settings.model_json_schema(schema_generator=_AsTyped)


def _choice(words: Iterable[str], synonyms: Iterable[str] = ()) -> JsonSchemaValue:
    """The list is what an editor offers. The pattern lets the loader's other spellings pass."""
    pattern = "|".join([*map(_spellings, (*words, *synonyms)), r"\$\{\w+\}"])
    return {"anyOf": [{"enum": list(words)}, {"type": "string", "pattern": f"^({pattern})$"}]}


def _spellings(word: str) -> str:
    """JSON Schema's patterns have no flag that ignores case."""
    return "".join("[-_ ]" if c == "-" else f"[{c}{c.upper()}]" if c.isalpha() else c for c in word)


if __name__ == "__main__":
    print(generate(), end="")
