"""A gateway's refusal, with no target to stop the agent: each agent shows the reason, and gives up by itself."""

import json
import re

import pytest

from tests.real import agents

GATEWAY = "http://127.0.0.1:4141"


@pytest.mark.parametrize(
    ("agent", "api", "line"),
    [
        (agents.CLAUDE_CODE, "anthropic", "ANTHROPIC_BASE_URL={url} {start}"),
        (agents.CODEX, "openai", "{start} -c openai_base_url={url}/v1"),
        (agents.OPENCODE_OPENAI, "openai", "OPENAI_BASE_URL={url} {start}"),
        (agents.GEMINI_CLI, "gemini", "GOOGLE_GEMINI_BASE_URL={url} {start}"),
        (agents.AIDER, "openai", "OPENAI_BASE_URL={url} {start}"),
    ],
    ids=["Claude Code", "Codex", "opencode", "Gemini CLI", "aider"],
    indirect=["agent"],
)
def test_a_refusal_is_shown_and_not_retried(agent, api, line, sandbox, provider):
    config = {
        "mode": "enforce",
        "sources": {"gateway": {"type": "gateway", "api": api}},
        "rules": {"tiny": {"sources": "gateway", "tokens": 10, "within": "1d"}},
    }
    sandbox.write({"project/config.yaml": json.dumps(config)})
    sandbox.start("spend-watchdog", "run", "--config", "config.yaml")
    sandbox.run("curl", "--silent", "--retry", "60", "--retry-delay", "1", "--retry-connrefused", f"{GATEWAY}/budget")
    output = sandbox.run("sh", "-c", line.format(url=GATEWAY, start=agent.start) + " 2>&1", check=False)
    assert "budget exhausted" in " ".join(output.split())
    assert not re.search("retrying|reconnecting", output, re.IGNORECASE)
    assert provider.model.bill.calls == []
