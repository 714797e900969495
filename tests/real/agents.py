"""One recipe for each real agent. A test that takes `agent` runs on all of `AGENTS`."""

import base64
import json
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from tests.real.install import Npm, Pip
from tests.real.provider.bill import Purpose
from tests.real.provider.script import Step
from tests.real.provider.server import PLAIN_PORT

# Agents are set to compact at about this many tokens. At their defaults, the one call that filled the context would
# cost so much that a miscount of all the others would hardly show.
CONTEXT_WINDOW = 100_000


@dataclass(frozen=True)
class Agent:
    title: str
    package: Npm | Pip
    start: str  # The command that does one task.
    source: str = ""  # The type of source that reads its logs.
    resume: str = ""  # The command that goes on with the latest session.
    delegate: tuple[Step, ...] = ()  # Steps that start a sub-agent and wait for it.
    subagent_mark: str | None = None  # Text that only a sub-agent's requests have.
    unrecorded: tuple[Purpose, ...] = ()  # Calls that its logs never show.
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # By their path in the home folder.

    @property
    def program(self) -> str:
        return self.start.split()[0]


_CLAUDE_COMMAND = "claude --print work --permission-mode default --allowedTools=Bash,Agent"
_CLAUDE_SETTINGS = {
    "CLAUDE_CODE_AUTO_COMPACT_WINDOW": str(CONTEXT_WINDOW),
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
}
CLAUDE_CODE = Agent(
    title="Claude Code, API key",
    package=Npm("@anthropic-ai/claude-code", "2.1.358"),
    source="claude-code",
    start=_CLAUDE_COMMAND,
    resume=f"{_CLAUDE_COMMAND} --continue",
    delegate=(Step(tool="Agent", arguments={"description": "Help", "prompt": "help", "run_in_background": False}),),
    subagent_mark="cc_is_subagent=true",
    env=_CLAUDE_SETTINGS | {"ANTHROPIC_API_KEY": "sk-ant-api03-dummy"},
)
CLAUDE_CODE_SUBSCRIPTION = replace(
    CLAUDE_CODE,
    title="Claude Code, subscription",
    env=_CLAUDE_SETTINGS | {"CLAUDE_CODE_OAUTH_TOKEN": "sk-ant-oat01-dummy"},
)


def _chatgpt_login() -> str:
    """Made up and unsigned. Only the stand-in ever sees it."""
    now = datetime.now(UTC)
    account = {"chatgpt_plan_type": "pro", "chatgpt_account_id": "dummy", "chatgpt_user_id": "dummy"}
    expiry = int((now + timedelta(days=10)).timestamp())
    claims = {"email": "dev@example.com", "exp": expiry, "https://api.openai.com/auth": account}
    parts = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in ({"alg": "none"}, claims, "unsigned"))
    token = b".".join(parts).decode().replace("=", "")
    tokens = {"id_token": token, "access_token": token, "refresh_token": "dummy", "account_id": "dummy"}
    return json.dumps({"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": now.isoformat()})


_CODEX_COMMAND = "codex exec --skip-git-repo-check --sandbox danger-full-access"
_CODEX_CONFIG = f"""\
model_auto_compact_token_limit = {CONTEXT_WINDOW}
check_for_update_on_startup = false
analytics.enabled = false
"""
CODEX = Agent(
    title="Codex, API key",
    package=Npm("@openai/codex", "0.177.3"),
    source="codex",
    start=f"{_CODEX_COMMAND} work",
    resume=f"{_CODEX_COMMAND} resume --last work",
    delegate=(Step(tool="spawn_agent", arguments={"task_name": "helper", "message": "help"}), Step(tool="wait_agent")),
    subagent_mark=r"\"agent_name\":\"/root/helper\"",
    files={
        ".codex/config.toml": _CODEX_CONFIG,
        ".codex/auth.json": json.dumps({"auth_mode": "apikey", "OPENAI_API_KEY": "sk-dummy"}),
    },
)
CODEX_CHATGPT = replace(CODEX, title="Codex, ChatGPT login", files=CODEX.files | {".codex/auth.json": _chatgpt_login()})

_OPENCODE_QUIET = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
_OPENCODE_CONFIG = {"autoupdate": False, "share": "disabled", "permission": "allow"}


def _opencode(provider: str, model: str) -> Agent:
    limit = {"context": CONTEXT_WINDOW + 20_000, "input": CONTEXT_WINDOW, "output": 20_000}
    config = _OPENCODE_CONFIG | {"provider": {provider.lower(): {"models": {model: {"limit": limit}}}}}
    task = {"description": "Help", "prompt": "help-the-parent", "subagent_type": "general"}
    return Agent(
        title=f"opencode, {provider}",
        package=Npm("opencode-ai", "1.19.5"),
        source="opencode",
        start=f"opencode run --model {provider.lower()}/{model} work",
        resume=f"opencode run --model {provider.lower()}/{model} --continue work",
        delegate=(Step(tool="task", arguments=task),),
        subagent_mark='"text":"help-the-parent"',
        unrecorded=("other",),
        env={f"OPENCODE_DISABLE_{name}": "1" for name in _OPENCODE_QUIET} | {f"{provider.upper()}_API_KEY": "sk-dummy"},
        files={".config/opencode/opencode.json": json.dumps(config)},
    )


OPENCODE_ANTHROPIC = _opencode("Anthropic", "claude-sonnet-4-6")
OPENCODE_OPENAI = _opencode("OpenAI", "gpt-5.5")
OPENCODE_OPENROUTER = _opencode("OpenRouter", "openai/gpt-5.5")

_GEMINI_SETTINGS = {
    "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": False}},
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False},
    "model": {"compressionThreshold": CONTEXT_WINDOW / 2**20, "disableLoopDetection": True},
}
GEMINI_CLI = Agent(
    title="Gemini CLI",
    package=Npm("@google/gemini-cli", "0.72.0"),
    source="gemini-cli",
    start="gemini --yolo --prompt work",
    resume="gemini --yolo --resume latest --prompt work",
    delegate=(Step(tool="invoke_agent", arguments={"agent_name": "generalist", "prompt": "help"}),),
    subagent_mark="Important Rules:",
    unrecorded=("other", "compaction"),
    env={"GEMINI_API_KEY": "dummy"},
    files={".gemini/settings.json": json.dumps(_GEMINI_SETTINGS)},
)

_AIDER_QUIET = "--no-check-update --no-analytics --no-show-model-warnings --no-show-release-notes"
AIDER = Agent(
    title="aider",
    package=Pip("aider-chat", "0.86.2"),
    start=f"aider {_AIDER_QUIET} --no-git --yes-always --edit-format diff --model gpt-5 --message work a.txt",
    env={"OPENAI_API_KEY": "sk-dummy", "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
    files={"project/a.txt": "hello\n"},
)

_OPENCLAW_CONFIG = {
    "agents": {"defaults": {"model": {"primary": "anthropic/claude-sonnet-4-6"}}},
    "update": {"checkOnStart": False},
}
# Works only behind a proxy, such as that of `exec`: OpenClaw refuses a provider's name at a loopback address.
OPENCLAW = Agent(
    title="OpenClaw",
    package=Npm("openclaw", "2026.9.6", needs_script=False),
    source="openclaw",
    start="openclaw agent --local --agent main --message work",
    resume="openclaw agent --local --agent main --message work",
    unrecorded=("other", "compaction"),
    env={"ANTHROPIC_API_KEY": "sk-ant-api03-dummy", "OPENCLAW_NO_AUTO_UPDATE": "1"},
    files={".openclaw/openclaw.json": json.dumps(_OPENCLAW_CONFIG)},
)
_LOCAL_MODEL = {"providers": {"anthropic": {"baseUrl": f"http://127.0.0.1:{PLAIN_PORT}", "models": []}}}
OPENCLAW_BASE_URL = replace(
    OPENCLAW, files={".openclaw/openclaw.json": json.dumps(_OPENCLAW_CONFIG | {"models": _LOCAL_MODEL})}
)

AGENTS = [CLAUDE_CODE, CLAUDE_CODE_SUBSCRIPTION, CODEX, CODEX_CHATGPT]  # Those whose logs show every call.
PROGRAMS = [CLAUDE_CODE, CODEX, OPENCODE_ANTHROPIC, GEMINI_CLI, AIDER, OPENCLAW]  # One recipe for each install.
