"""The readers' tables, held to the official SDKs. A new SDK's new field fails here until someone decides its price."""

import typing
from importlib import import_module

import pytest
from pydantic import BaseModel

from spend_watchdog.clients.usage import anthropic, openai
from spend_watchdog.clients.usage.fields import ELSEWHERE, UNPRICED, Skip
from spend_watchdog.sources.openai import usage as openai_usage

RESPONSES = "openai.types.responses"
ROW = {**openai_usage.OTHER_FIELDS, **dict.fromkeys(openai_usage.Row.model_fields, ELSEWHERE)}
TABLES = {
    "anthropic.types:Usage": anthropic.USAGE,
    "anthropic.types:MessageDeltaUsage": anthropic.USAGE,
    "anthropic.types.beta:BetaUsage": anthropic.USAGE,
    "anthropic.types.beta:BetaMessageDeltaUsage": anthropic.USAGE,
    "anthropic.types.beta:BetaIterationsUsage": anthropic.ITERATION,
    "openai.types:CompletionUsage": openai.USAGE,
    "openai.types.create_embedding_response:Usage": openai.USAGE,
    f"{RESPONSES}:ResponseUsage": openai.USAGE,
    f"{RESPONSES}.response:ToolUsage": openai.TOOL_USAGE,
    f"{RESPONSES}.response:ToolUsageImageGen": openai.PICTURE,
    f"{RESPONSES}.response_output_item:ImageGenerationCallSvgUsage": openai.PICTURE,
    "openrouter.components:ChatUsage": openai.USAGE,
    "openrouter.components:Usage": openai.USAGE,
    "openrouter.components:ORAnthropicServerToolUsage": anthropic.USAGE["server_tool_use"],
}


def sdk(name):
    module, _, attribute = name.partition(":")
    return getattr(import_module(module), attribute)


def models(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        annotation.model_rebuild()
        yield annotation
    for argument in typing.get_args(annotation):
        yield from models(argument)


def fields(annotation, table, path=()):
    """Each field's path, and what the table says of it."""
    for model in models(annotation):
        for name, field in model.model_fields.items():
            meaning = table.get(name)
            if isinstance(meaning, dict):
                yield from fields(field.annotation, meaning, (*path, name))
            else:
                yield (*path, name), meaning


def undecided(annotation, table):
    found = dict(fields(annotation, table))
    assert found
    return [".".join(path) for path, meaning in found.items() if meaning is None]


@pytest.mark.parametrize("name", TABLES)
def test_every_field_of_a_replys_usage_has_been_decided(name):
    assert undecided(sdk(name), TABLES[name]) == []


def test_every_field_of_openais_usage_report_has_been_decided():
    page = sdk("openai.types.admin.organization.usage_completions_response:Data")
    for row in models(page.model_fields["results"].annotation):
        if "Costs" not in row.__name__:
            assert undecided(row, ROW) == []


def test_a_field_that_an_sdk_gains_is_noticed():
    class Cache(sdk("anthropic.types:CacheCreation")):
        ephemeral_1d_input_tokens: int

    class Usage(sdk("anthropic.types:Usage")):
        cache_creation: Cache | None

    assert undecided(Usage, anthropic.USAGE) == ["cache_creation.ephemeral_1d_input_tokens"]


@pytest.mark.parametrize("name", [name for name in TABLES if TABLES[name] in (anthropic.USAGE, openai.USAGE)])
def test_every_count_that_is_not_free_changes_the_report(name):
    read = anthropic.read if TABLES[name] is anthropic.USAGE else openai.read
    for path, meaning in fields(sdk(name), TABLES[name]):
        if meaning is UNPRICED or not isinstance(meaning, Skip):
            usage = 7
            for field in reversed(path):
                usage = {field: usage}
            report = read({"usage": usage})
            assert report.notices if meaning is UNPRICED else 7 in report.parts[0].counts.values(), path
