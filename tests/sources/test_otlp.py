import gzip
import itertools
import json
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from decimal import Decimal

import httpx2
import pytest

from spend_watchdog.config.document import ConfigError
from spend_watchdog.config.settings import ModelPrice
from spend_watchdog.engine.engine import Engine
from tests.support.host import free_port
from tests.support.otlp import MODEL, claude, counter, event, genai, logs, metrics, protobuf, span, traces
from tests.support.world import PARTS

RULE = "r: {sources: api, spend: 1000, within: 1h}"
DETAILS = "gen_ai.client.inference.operation.details"
INPUT = "gen_ai.client.inference.usage.input_tokens"


class Collector:
    """The source on a real port, with the engine on the test's clock."""

    def __init__(self, world, pool, client):
        self.world, self.pool, self.client, self.port = world, pool, client, free_port()

    def start(self, rules=RULE, settings=""):
        source = f"{{type: otlp, listen: {self.port}{settings}}}"
        parts = PARTS.replace("{type: openai, admin_key: scripted, every: 10s, lag: 15m}", source)
        self.world.configure(rules, parts, real=["api"])

    def restart(self):
        self.world.engine.context.listeners.close()
        self.world.restart()

    def while_running(self, work):
        answer = self.pool.submit(work)
        while not wait([answer], 0.002).done:
            self.world.engine.shielded(lambda: self.world.run(0))
        self.world.run(0)
        return answer.result()

    def post(self, path, content, kind="application/json", **headers):
        url, headers = f"http://127.0.0.1:{self.port}{path}", {"Content-Type": kind, **headers}
        return self.while_running(lambda: self.client.post(url, content=content, headers=headers))

    def send(self, *requests, binary=False):
        """Gives the rule's total."""
        for path, body in requests:
            encoded = (protobuf(path, body), "application/x-protobuf") if binary else (json.dumps(body),)
            self.post(path, *encoded).raise_for_status()
        return self.world.rule()[1]

    def warnings(self):
        return "\n".join(self.world.team.texts("warning"))


@pytest.fixture(scope="module")
def client():
    with httpx2.Client(timeout=60, headers={"Connection": "close"}) as made:
        yield made


@pytest.fixture
def otlp(world, client):
    with ThreadPoolExecutor(1) as pool:
        (made := Collector(world, pool, client)).start()
        yield made
    world.engine.context.listeners.close()


def reconfigure(otlp, *args, **options):
    otlp.world.engine.context.listeners.close()
    otlp.start(*args, **options)


SONNET = {"model": "claude-sonnet-4-5", "input_tokens": 1000, "cache_read_tokens": 100_000, "output_tokens": 1000}
WRITES = SONNET | {"cache_creation_tokens": 10_000}
CODEX = {"model": "gpt-5", "input_token_count": "101000", "cached_token_count": 100_000, "output_token_count": "1000"}
GEMINI = {"model": "gemini-2.5-pro", "input_token_count": 100_500, "cached_content_token_count": 100_000}
GEMINI |= {"tool_token_count": 500, "output_token_count": 400, "thoughts_token_count": 600}


@pytest.mark.parametrize("binary", [False, True])
def test_each_agents_event_is_priced_and_a_retry_adds_nothing(otlp, world, binary):
    cases = [
        ("api_request", WRITES, 0.0855),
        ("claude_code.api_request", WRITES | {"cache_creation_1h_tokens": 10_000}, 0.108),
        ("api_request", WRITES | {"cost_usd": 0.108}, 0.108),  # Only its own figure shows the hour's cache.
        ("api_request", WRITES | {"cost_usd": 0.9}, 0.0855),
        ("codex.sse_event", CODEX | {"tool_token_count": "102000", "reasoning_token_count": 500}, 0.02375),
        ("codex.sse_event", {"event.kind": "response.completed", "model": "gpt-5"}, 0),
        ("gemini_cli.api_response", GEMINI, 0.02375),
    ]
    before = 0
    for name, values, usd in cases:
        request = logs(event(name, world.now, values))
        before += usd
        assert otlp.send(request, request, binary=binary) == pytest.approx(before), (name, values)


def test_the_genai_spellings_are_read_and_never_added_up(otlp, world):
    old = {"gen_ai.usage.prompt_tokens": 100_000, "gen_ai.usage.completion_tokens": 100_000}
    inference = {"openinference.span.kind": "LLM", "llm.model_name": MODEL, "llm.token_count.prompt": 100_000}
    uncached = {"gen_ai.request.model": "claude-sonnet-4-5", "gen_ai.usage.input_tokens": 1000}
    spans = [
        (genai(1) | old, 4),
        ({"llm.request.type": "chat", "gen_ai.request.model": MODEL} | old, 4),
        (inference, 1),
        (genai(1) | {"gen_ai.operation.name": "acompletion"}, 1),  # As a LiteLLM proxy names a chat.
        (uncached | {"gen_ai.usage.cache_read_input_tokens": 100_000}, 0.033),
        (genai(9) | {"gen_ai.operation.name": "invoke_agent"}, 0),
        (inference | {"openinference.span.kind": "CHAIN"}, 0),
        ({"gen_ai.usage.input_tokens": 100_000}, 0),  # As Codex repeats its events, with no model.
    ]
    request = traces(*(span(n, world.now, values) for n, (values, _) in enumerate(spans, 1)))
    assert otlp.send(request) == otlp.send(request, binary=True) == pytest.approx(sum(usd for _, usd in spans))


def test_whatever_order_its_signals_come_in_a_call_counts_once(otlp, world):
    session, total = {"session.id": "s"}, 0
    tokens = {"model": MODEL, "type": "input", **session}
    for number, order in enumerate(itertools.permutations(range(4)), 1):
        sender, now = {"host.name": f"h{number}"}, world.now
        signals = [
            logs(claude(now, 2), **sender),
            traces(span(number, now, genai(2, **session)), **sender),
            metrics(counter("claude_code.token.usage", now - 60, now, 200_000, tokens), **sender),
            metrics(counter(INPUT, now - 60, now, 200_000, {"gen_ai.request.model": MODEL}), **sender),
        ]
        total += 2
        assert [otlp.send(signals[index]) for index in (*order, order[0])] == [total] * 5, order


def test_which_signal_counts_outlives_a_restart(otlp, world):
    spans = traces(span(1, world.now, genai(2, **{"session.id": "s"})))
    assert otlp.send(spans) == 2
    otlp.restart()
    assert otlp.send(logs(claude(world.now, 2))) == 2
    otlp.restart()
    assert otlp.send(spans) == 2


def test_one_sessions_events_do_not_hide_anothers_metrics(otlp, world):
    tokens = {"model": MODEL, "type": "input", "session.id": "other"}
    points = metrics(counter("claude_code.token.usage", world.now - 60, world.now, 300_000, tokens))
    assert otlp.send(logs(claude(world.now, 2)), points) == 5


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("ids", [("", ""), ("r", "r"), ("r", "")])
def test_a_span_and_its_event_are_one_call(otlp, world, ids, flipped):
    of_span, of_event = (genai(2, **{"gen_ai.response.id": id}) for id in ids)
    requests = [traces(span(1, world.now, of_span)), logs(event(DETAILS, world.now, of_event, span=1))]
    assert otlp.send(*requests[:: -1 if flipped else 1]) == 2


def test_a_model_span_around_others_adds_nothing_but_a_loop_of_equal_calls_does(otlp, world):
    children = [span(n, world.now, genai(2), parent=9) for n in (1, 2)]
    assert otlp.send(traces(*children), traces(span(9, world.now, genai(4)))) == 4
    assert otlp.send(traces(span(8, world.now, genai(2)), span(3, world.now, genai(2), parent=8))) == 6


@pytest.mark.parametrize("between", [0, 1, 2])
def test_nested_spans_with_the_same_usage_are_one_call_in_any_order(otlp, world, between):
    layers = [genai(2), *[{"code.function": "retry"}] * between, genai(2)]
    for number, order in enumerate(itertools.permutations(range(len(layers))), 1):
        spans = [span(number * 10 + n + 1, world.now, layers[n], parent=number * 10 + n) for n in order]
        assert otlp.send(*map(traces, spans)) == otlp.send(traces(*spans)) == 2 * number, order


def test_a_call_that_a_tool_makes_within_another_call_counts_too(otlp, world):
    tool = span(2, world.now, {"gen_ai.operation.name": "execute_tool"}, parent=1)
    assert otlp.send(traces(span(3, world.now, genai(3), parent=2), tool, span(1, world.now, genai(2)))) == 5


@pytest.mark.parametrize("order", [(3, 2, 5, 4, 1), (3, 5, 2, 4, 1), (5, 4, 3, 2, 1), (1, 3, 5, 4, 2)])
def test_a_tools_call_does_not_hide_that_the_outer_span_repeats_another(otlp, world, order):
    spans = {1: (genai(2), 9), 2: ({}, 1), 3: (genai(2), 2), 4: ({}, 1), 5: (genai(3), 4)}  # With their parents.
    assert otlp.send(*(traces(span(n, world.now, spans[n][0], parent=spans[n][1])) for n in order)) == 5


def test_equal_calls_side_by_side_all_count_and_a_circle_of_parents_hangs_nothing(otlp, world):
    calls = [span(n, world.now, genai(2), parent=8) for n in (1, 2, 3)]
    assert otlp.send(traces(*calls, span(8, world.now, {}, parent=9), span(9, world.now, {}, parent=8))) == 6


def test_cumulative_metrics_count_their_rise_across_restarts_of_either_side(otlp, world):
    def point(start, usd, ago=0):
        return metrics(counter(INPUT, start, world.now - ago, usd * 100_000, {"model": MODEL}, cumulative=True))

    old = world.now - 600
    assert otlp.send(point(old, 500)) == 0  # It began before anyone listened.
    world.run(60)
    assert otlp.send(point(old, 503), point(old, 503), point(old, 501, ago=30)) == 3
    otlp.restart()
    world.run(60)
    assert otlp.send(point(old, 504), point(world.now - 20, 2)) == 6


def test_the_real_sdk_with_spans_and_metrics_is_counted_once(otlp, world):
    code = f"""
import sys
from opentelemetry.exporter.otlp.proto.http import Compression, metric_exporter, trace_exporter
from opentelemetry.sdk import metrics, trace
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace.export import BatchSpanProcessor
meters = metrics.MeterProvider([PeriodicExportingMetricReader(metric_exporter.OTLPMetricExporter())])
tracers = trace.TracerProvider()
tracers.add_span_processor(BatchSpanProcessor(trace_exporter.OTLPSpanExporter(compression=Compression.Gzip)))
tokens = meters.get_meter("test").create_histogram("gen_ai.client.token.usage")
for _ in range(3):
    tracers.get_tracer("test").start_span("chat", attributes={genai(2)}).end()
    tokens.record(200_000, {{"gen_ai.token.type": "input", "gen_ai.request.model": "{MODEL}"}})
meters.shutdown()
tracers.shutdown()
"""
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{otlp.port}", "OTEL_SERVICE_NAME": "script"}
    otlp.while_running(lambda: subprocess.run([sys.executable, "-c", code], env=env, check=True))
    assert world.rule()[1] == 6


def test_hosts_share_a_budget_and_each_service_has_its_own(otlp, world):
    reconfigure(otlp, f"{RULE}\nown: {{sources: api, spend: 5, within: 1h, each: service}}")
    senders = [("loop", "a"), ("loop", "b"), ("calm", "a")]
    assert otlp.send(*(logs(claude(world.now, 3), service=s, **{"host.name": h}) for s, h in senders)) == 9
    assert [incident["each"] for incident in world.incidents()] == ["loop"]


def test_what_must_be_refused_counts_nothing(otlp, world):
    reconfigure(otlp, settings=", token: right-token")
    good, right = json.dumps(logs(claude(world.now, 2))[1]), {"Authorization": "Bearer right-token"}
    zipped = right | {"Content-Encoding": "gzip"}
    cases = [
        (401, "/v1/logs", good, "application/json", {}),
        (401, "/v1/logs", good, "application/json", {"Authorization": "Bearer wrong"}),
        (403, "/v1/logs", good, "application/json", right | {"Origin": "https://example.com"}),
        (415, "/v1/logs", good, "text/plain", right),
        (404, "/", good, "application/json", right),
        (400, "/v1/logs", good[:-5], "application/json", right),
        (400, "/v1/logs", '{"resourceLogs": 5}', "application/json", right),
        (400, "/v1/logs", '{"x":' + "[" * 100_000, "application/json", right),
        (400, "/v1/logs", good.replace('Nano": "', 'Nano": "' + "9" * 400), "application/json", right),
        (400, "/v1/logs", good, "application/x-protobuf", right),
        (400, "/v1/logs", good, "application/json", zipped),
        (413, "/v1/logs", gzip.compress(b" " * 17_000_000, 1), "application/json", zipped),
        (413, "/v1/logs", gzip.compress(b"\x0a\x00" * 2_000_000, 1), "application/x-protobuf", zipped),
        (413, "/v1/logs", json.dumps(logs(*[{}] * 100_001)[1]), "application/json", right),
    ]
    assert [otlp.post(*case, **headers).status_code for _, *case, headers in cases] == [case[0] for case in cases]
    assert world.rule()[1] == 0
    assert "Bearer token is missing or wrong" in otlp.warnings()
    assert otlp.post("/v1/logs", gzip.compress(good.encode()), **zipped).json() == {}
    assert world.rule()[1] == 2


def test_a_probe_of_the_port_is_no_warning_and_a_refusal_names_its_sender(otlp, world):
    reconfigure(otlp, settings=", token: right-token")
    otlp.while_running(lambda: otlp.client.get(f"http://127.0.0.1:{otlp.port}/"))
    assert otlp.warnings() == ""
    otlp.post("/v1/logs", "{}")
    assert "a report from 127.0.0.1 is refused" in otlp.warnings()


def test_a_prompt_cut_in_the_middle_of_an_emoji_loses_no_call(otlp, world):
    reconfigure(otlp, "r: {sources: api, spend: 1000, within: 1h, where: {service: 🤖}}")
    prompt = event("user_prompt", world.now, {"prompt": "\ude00 cut \ud83d"})
    assert otlp.send(logs(prompt, claude(world.now, 2), service="🤖")) == 2


@pytest.mark.parametrize("count", [-5, 10**15, "many"])
def test_a_garbage_record_is_refused_and_announced_and_the_rest_count(otlp, world, count):
    path, body = logs(claude(world.now, 2), claude(world.now - 1, 2, output_tokens=count))
    assert otlp.post(path, json.dumps(body)).json()["partialSuccess"]["rejectedLogRecords"] == "1"
    assert (world.rule()[1], "negative, impossibly large" in otlp.warnings()) == (2, True)


def test_usage_that_is_missing_or_unknown_and_a_wrong_clock_are_announced(otlp, world):
    unknown = counter("acme.token.usage", world.now - 60, world.now, 5, {})
    otlp.send(traces(span(1, world.now, genai(0)), service="bare"), metrics(unknown, service="odd"))
    assert otlp.send(logs(claude(world.now - 600, 2), claude(world.now + 8 * 3600, 3), service="slow")) == 5
    for words in ("service bare reports model calls with no usage", "service odd", "service slow reports calls that"):
        assert words in otlp.warnings()


def test_usage_on_a_span_of_another_kind_is_announced_unless_its_calls_were_counted(otlp, world):
    run = span(9, world.now, genai(2) | {"gen_ai.operation.name": "invoke_agent"})
    assert otlp.send(traces(run, span(1, world.now, genai(2)), service="whole"), traces(run, service="runs")) == 2
    assert ("service runs" in otlp.warnings(), "service whole" in otlp.warnings()) == (True, False)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("handle_responses", {"gen_ai.usage.input_tokens": 200_000}),  # Codex's.
        ("llm_call", genai(2) | {"gen_ai.operation.name": "llm_call"}),  # Gemini CLI's.
        ("openclaw.model.usage", genai(2)),
    ],
)
def test_a_copy_of_usage_is_announced_only_if_what_it_copies_never_comes(otlp, world, name, values):
    copy = span(1, world.now, values, name=name)
    assert otlp.send(traces(copy, service="both"), traces(copy, service="traces-only")) == 0
    world.run(10)
    assert otlp.send(logs(claude(world.now, 2), service="both")) == 2
    otlp.restart()
    world.run(45)
    assert "service traces-only reports usage only in a form that is not counted" in otlp.warnings()
    assert "service both" not in otlp.warnings()


def test_a_request_that_cannot_be_stored_is_to_be_sent_again(otlp, world, monkeypatch):
    def full():
        raise sqlite3.OperationalError("database or disk is full")

    path, body = logs(claude(world.now, 2))
    with monkeypatch.context() as patch:
        patch.setattr(world.store.ledger, "write", full)
        assert otlp.post(path, json.dumps(body)).status_code == 503
    assert otlp.send((path, body)) == 2
    otlp.restart()
    assert world.rule()[1] == 2


def test_a_reload_keeps_the_port_and_brings_new_prices(otlp, world):
    price = ModelPrice.model_construct(input=Decimal(20), output=Decimal(20))
    config, old = replace(world.config, prices={MODEL: price}), world.engine
    old.close(config)
    world.engine = Engine(config, world.store, world.runtime, old.context.listeners)
    world.engine.start(old)
    assert otlp.send(logs(claude(world.now, 2))) == 4


def test_other_hosts_need_a_token(world):
    with pytest.raises(ConfigError, match="Set a token"):
        world.configure(RULE, "sources: {api: {type: otlp, listen: '0.0.0.0:4318'}}")
