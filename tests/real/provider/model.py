"""Decides the reply to a request of any API, and bills it.

A token is four bytes of request. What a conversation sent before is read from the cache. The rest is written to it if
the request asks for that, as Anthropic's do, and is otherwise plain input.
"""

import json
import math
import re
import uuid
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tests.real.provider.bill import Bill, Call, Purpose, Tokens, cost
from tests.real.provider.script import FINISH, Script, Step

Json = dict[str, Any]

# Each agent's shell tool, and its argument that takes the command.
SHELL_TOOLS = {"Bash": "command", "bash": "command", "run_shell_command": "command", "exec": "command"}
COMPACTION_PROMPT = re.compile(
    "detailed summary|CONTEXT CHECKPOINT|compaction_trigger|state_snapshot>|anchored summary"
)
SUMMARY = Step(output_tokens=10_000)


@dataclass(frozen=True)
class Request:
    route: str  # Such as "POST api.anthropic.com/v1/messages", or "WS api.openai.com/v1/responses".
    text: str
    body: Json

    @property
    def model(self) -> str:
        in_path = re.search(r"/models/([^:]+):", self.route)
        return in_path[1] if in_path else self.body["model"]

    @property
    def messages(self) -> list[Json]:
        found = self.body.get("messages") or self.body.get("contents") or self.body.get("input")
        return found if isinstance(found, list) else []

    @property
    def tools(self) -> dict[str, Json]:
        among_messages = [item for item in self.messages if item.get("type") == "additional_tools"]
        return _by_name([*(self.body.get("tools") or ()), *among_messages])


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Json | str  # Text, for a tool that takes a program.
    namespace: str | None


@dataclass(frozen=True)
class Reply:
    id: str
    tokens: Tokens
    usd: float = 0
    text: str = ""
    tool_call: ToolCall | None = None


class Model:
    def __init__(self) -> None:
        self.bill = Bill()
        self.script = Script()
        self.hold_at_usd = math.inf  # While the bill is this high, calls wait unanswered and unbilled.
        self.subagent_mark: str | None = None  # Text by which it knows a request of a sub-agent.
        self._cached: Counter[str] = Counter()  # By conversation: the size of its last prompt.
        self._grown: Counter[str] = Counter()  # By conversation: tokens that steps have added.
        self._stored: dict[str, tuple[int, dict[str, Json]]] = {}  # By reply: its prompt's size and tools.

    def reply(self, request: Request) -> Reply:
        reply_id = uuid.uuid4().hex
        # With previous_response_id a request carries only what is new, but pays for the whole conversation.
        previous = (request.body.get("previous_response_id") or "").removeprefix("resp_")
        earlier_size, earlier_tools = self._stored.get(previous, (0, {}))
        size, tools = earlier_size + len(request.text) // 4, request.tools or earlier_tools
        self._stored[reply_id] = size, tools
        if request.body.get("generate") is False:  # Codex warms up its socket, for free.
            return Reply(reply_id, Tokens())

        subagent = self.subagent_mark is not None and self.subagent_mark in request.text
        purpose, step = self._next_step(request, tools, subagent)
        conversation = f"{request.model} {request.body.get('prompt_cache_key')} {subagent} {sorted(tools)}"
        self._grown[conversation] += step.grow_context
        size += self._grown[conversation]
        tokens = _split(request, size, min(size, self._cached[conversation]), step.output_tokens)
        if purpose == "compaction":
            self._grown.clear()  # Some agents ask for the summary outside the conversation, with no tools.
            del self._cached[conversation]
        elif tools:
            self._cached[conversation] = size

        usd = cost(request.model, tokens)
        self.bill.calls.append(Call(request.route, request.model, purpose, tokens, usd))
        tool_call = _tool_call(step, tools)
        return Reply(reply_id, tokens, usd, "Next." if tool_call else _final_text(request), tool_call)

    def _next_step(self, request: Request, tools: dict[str, Json], subagent: bool) -> tuple[Purpose, Step]:
        if COMPACTION_PROMPT.search(json.dumps(request.messages[-2:])):
            return "compaction", SUMMARY
        # Such as a call for a title. Codex's has tools, but asks for an answer in JSON.
        if not tools.keys() & SHELL_TOOLS or (request.body.get("text") or {}).get("format"):
            return "other", FINISH
        return "sub-agent" if subagent else "task", self.script.next_step(subagent=subagent)


def _by_name(tools: list[Json]) -> dict[str, Json]:
    found = {}
    for tool in tools:
        if group := tool.get("functionDeclarations") or tool.get("tools"):
            namespace = {"namespace": tool["name"]} if tool.get("type") == "namespace" else {}
            found |= {name: each | namespace for name, each in _by_name(group).items()}
        else:
            definition = tool.get("function", tool)
            found[definition.get("name") or definition["type"]] = definition
    return found


def _split(request: Request, prompt: int, cached: int, output: int) -> Tokens:
    if '"cache_control"' not in request.text:
        return Tokens(input=prompt - cached, cache_read=cached, output=output)
    after_last_breakpoint = min(3, prompt - cached)
    written = prompt - cached - after_last_breakpoint
    if re.search(r'"ttl": ?"1h"', request.text):
        return Tokens(input=after_last_breakpoint, cache_read=cached, cache_write_1h=written, output=output)
    return Tokens(input=after_last_breakpoint, cache_read=cached, cache_write_5m=written, output=output)


def _tool_call(step: Step, tools: dict[str, Json]) -> ToolCall | None:
    if step.tool:
        return ToolCall(step.tool, step.arguments or {}, tools[step.tool].get("namespace"))
    if not step.command:
        return None
    name = next(name for name in SHELL_TOOLS if name in tools)
    namespace = tools[name].get("namespace")
    if tools[name].get("type") == "custom":  # Codex's shell is reached from JavaScript.
        return ToolCall(
            name, f"text((await tools.exec_command({json.dumps({'cmd': step.command})})).output)", namespace
        )
    arguments = {SHELL_TOOLS[name]: step.command}
    if name == "bash":  # opencode requires it.
        arguments["description"] = "A step"
    return ToolCall(name, arguments, namespace)


def _final_text(request: Request) -> str:
    """An answer in the form that the request expects."""
    if "complexity_score" in request.text:  # Gemini CLI is choosing a model. A high score gets the dearer one.
        return '{"complexity_reasoning": "Hard", "complexity_score": 90}'
    if "SEARCH/REPLACE" in request.text:  # aider has no tools. It goes on only after an edit that does not apply.
        return "a.txt\n```\n<<<<<<< SEARCH\nnot there\n=======\nnew\n>>>>>>> REPLACE\n```\n"
    if '"json_schema"' in request.text:
        return '{"title": "A task"}'
    return "<summary>Done so far.</summary>"
