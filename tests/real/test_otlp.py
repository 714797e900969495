"""Real agents that send every signal they have over OTLP are counted once, at the true bill."""

import pytest

from tests.real import agents
from tests.real.test_logs import long_task, status, wait_until

URL = "http://127.0.0.1:4318"
CONFIG = """
sources: {team: {type: otlp, token: the-token}}
rules: {spend: {sources: team, spend: 1000, within: 1h}, calls: {sources: team, calls: 1000, within: 1h}}
"""
ENVIRONMENT = {
    "OTEL_EXPORTER_OTLP_ENDPOINT": URL,
    "OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer the-token",
    "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
    "CLAUDE_CODE_ENHANCED_TELEMETRY_BETA": "1",
    "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
    **dict.fromkeys(("OTEL_LOGS_EXPORTER", "OTEL_METRICS_EXPORTER", "OTEL_TRACES_EXPORTER"), "otlp"),
    "GEMINI_TELEMETRY_ENABLED": "true",
    "GEMINI_TELEMETRY_OTLP_PROTOCOL": "http",
    "GEMINI_TELEMETRY_OTLP_ENDPOINT": URL,
}
CODEX_SETTINGS = "".join(
    f'[otel.{exporter}.otlp-http]\nendpoint = "{URL}/v1/{signal}"\nprotocol = "binary"\n'
    'headers = { Authorization = "Bearer the-token" }\n'
    for exporter, signal in (("exporter", "logs"), ("trace_exporter", "traces"), ("metrics_exporter", "metrics"))
)


@pytest.mark.parametrize(
    "agent", [agents.CLAUDE_CODE_SUBSCRIPTION, agents.CODEX, agents.GEMINI_CLI], ids=lambda a: a.title, indirect=True
)
def test_its_telemetry_equals_the_true_bill(agent, sandbox, provider):
    sandbox.write({".config/spend-watchdog/config.yaml": CONFIG})
    sandbox.write({".codex/config.toml": agents.CODEX.files[".codex/config.toml"] + CODEX_SETTINGS})
    sandbox.start("spend-watchdog", "run")
    wait_until(lambda: status(sandbox)["running"], "the daemon runs")
    sandbox.env |= ENVIRONMENT
    provider.model.script, bill = long_task(agent), provider.model.bill
    sandbox.run(*agent.start.split())

    wait_until(lambda: status(sandbox)["rules"]["calls"]["value"] >= len(bill.calls), "every call is counted")
    rules = status(sandbox)["rules"]
    assert rules["calls"]["value"] == len(bill.calls)
    assert rules["spend"]["value"] == pytest.approx(bill.usd, abs=1e-4)
