"""The parts of the stand-in that the agents' usual runs do not reach."""

import json

import pytest

from tests.real.agents import CODEX_CHATGPT
from tests.real.provider.script import Script, Step

CHAT_CLIENT = """
import openai, sys
client = openai.OpenAI(base_url=sys.argv[1], api_key="sk-dummy")
request = {"model": "gpt-5.5", "messages": [{"role": "user", "content": "hello"}]}
*_, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
print(last.usage.model_dump_json())
"""
GEMINI_CLIENT = """
import urllib.request
url = "https://generativelanguage.googleapis.com/v1beta/models/gemini-3.5-flash-lite:streamGenerateContent?alt=sse"
print(urllib.request.urlopen(url, b'{"contents": [{"parts": [{"text": "hello"}]}]}').read().decode())
"""


@pytest.mark.parametrize("url", ["https://api.openai.com/v1", "https://openrouter.ai/api/v1"])
def test_a_chat_stream_reports_what_was_billed(sandbox, provider, url):
    usage = json.loads(sandbox.run("python", "-c", CHAT_CLIENT, url))
    usd = provider.model.bill.usd
    assert usd == pytest.approx((usage["prompt_tokens"] * 5 + usage["completion_tokens"] * 30) / 10**6)
    assert usage.get("cost") == (usd if "openrouter" in url else None)


def test_a_gemini_stream_reports_what_was_billed(sandbox, provider):
    usage = json.loads(sandbox.run("python", "-c", GEMINI_CLIENT).removeprefix("data: "))["usageMetadata"]
    output = usage["candidatesTokenCount"] + usage["thoughtsTokenCount"]
    assert provider.model.bill.usd == pytest.approx((usage["promptTokenCount"] * 0.3 + output * 2.5) / 10**6)


@pytest.mark.parametrize("agent", [CODEX_CHATGPT], ids=["Codex"], indirect=True)
def test_without_websockets_codex_is_billed_for_its_compressed_requests(agent, sandbox, provider):
    provider.websockets = False
    provider.model.script = Script([Step(command="touch done")])
    sandbox.run(*agent.start.split())
    assert (sandbox.project / "done").exists()
    assert [call.route for call in provider.model.bill.calls] == ["POST chatgpt.com/backend-api/codex/responses"] * 2
