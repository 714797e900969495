"""Every `type` that a config may name, and its settings. A module is imported only when it is used."""

from pkgutil import resolve_name

from spend_watchdog.config.settings import Part

KINDS = {
    "sources": {
        "openai": "openai.source:OpenAISettings",
        "anthropic": "anthropic:AnthropicSettings",
        "openrouter": "openrouter:OpenRouterSettings",
        "litellm": "litellm:LiteLLMSettings",
        "otlp": "otlp:OtlpSettings",
        "usage-log": "usage_log:UsageLogSettings",
        "claude-code": "claude_code:ClaudeCodeSettings",
        "codex": "codex:CodexSettings",
        "opencode": "opencode:OpencodeSettings",
        "gemini-cli": "gemini_cli:GeminiCliSettings",
        "openclaw": "openclaw:OpenClawSettings",
        "aws-ec2": "aws_ec2:Ec2SourceSettings",
        "aws-bedrock": "aws_bedrock:BedrockSettings",
        "aws-cost-explorer": "aws_cost_explorer:CostExplorerSettings",
        "gateway": "gateway:GatewaySettings",
        "traffic": "traffic:TrafficSettings",
    },
    "targets": {
        "process": "process:ProcessSettings",
        "systemd": "systemd:SystemdSettings",
        "api-key": "api_key:ApiKeySettings",
        "ec2": "ec2.target:Ec2TargetSettings",
        "aws-identity": "aws_identity:IdentitySettings",
        "docker": "docker.target:DockerSettings",
        "kubernetes": "kubernetes.settings:KubernetesSettings",
        "command": "command:CommandSettings",
    },
    "alerts": {
        "slack": "slack.channel:SlackSettings",
        "sms": "sms:SmsSettings",
        "call": "call:CallSettings",
        "apprise": "apprise:AppriseSettings",
        "desktop": "desktop:DesktopSettings",
    },
}


def settings_class(section: str, kind: str) -> type[Part]:
    found: type[Part] = resolve_name(f"spend_watchdog.{section}.{KINDS[section][kind]}")
    return found
