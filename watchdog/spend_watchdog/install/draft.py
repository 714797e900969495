"""A first config, from a survey. It names secrets and never holds one."""

import json
import re
from dataclasses import dataclass, field

from spend_watchdog.install.shipped import shipped
from spend_watchdog.install.survey import CODING_AGENTS, Survey

# A source's type, to its setting and the variables that may hold its key.
_PROVIDERS = {
    "openai": ("admin_key", "OPENAI_ADMIN_KEY"),
    "anthropic": ("admin_key", "ANTHROPIC_ADMIN_KEY", "ANTHROPIC_ADMIN_API_KEY"),
    "openrouter": ("api_key", "OPENROUTER_MANAGEMENT_KEY", "OPENROUTER_PROVISIONING_KEY", "OPENROUTER_API_KEY"),
}
_LIMITS = {"burst": "spend: $50, within: 10m", "daily": "spend: $200, per: day", "monthly": "spend: $2000, per: month"}
_SMS = """\
  # phone:
  #   type: sms  # Or call, which rings until you acknowledge it.
  #   account_sid: ${TWILIO_ACCOUNT_SID}
  #   auth_token: ${TWILIO_AUTH_TOKEN}
  #   from: +12025550100
  #   to: +12025550123"""


@dataclass
class _Group:
    """Sources that never see the same call, so that one rule may add them up."""

    sources: list[str] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)


class Draft:
    def __init__(self, found: Survey) -> None:
        self._found = found
        self._sources: list[str] = []
        self._targets: list[str] = []
        self._groups: dict[str, _Group] = {}
        self.summary: list[str] = []  # What was found, and what is left to the user.
        self._add_logs()
        self._add_providers()
        self._add_aws()
        if not self._groups:
            self.summary.append("No agent logs, admin keys or AWS config. Start from the usage-log source in the file.")
            self._add_source("api", "usage", "usage-log", "A JSON line for each call, written by your agent.")
            self._sources.append(f"    path: {_quoted(found.home / 'agent-usage.jsonl')}")
        self._add_running()

    def text(self) -> str:
        slack = ["  team:", "    type: slack", "    webhook_url: ${SLACK_WEBHOOK_URL}"]
        example = [
            "  # Add it to the stop list of each rule.",
            "  # agent:",
            "  #   type: process",
            "  #   name: agent.py",
        ]
        return "\n".join(
            [
                f"# yaml-language-server: $schema={shipped('deploy/config.schema.json').as_uri()}",
                "# A ${NAME} is read from the file credentials/NAME beside this one, or from the environment.",
                "",
                "mode: dry-run  # Alerts, but stops nothing. Change it to enforce once the limits suit you.",
                "update_prices: true  # Download the prices of new models while running.",
                *("", "sources:", *self._sources),
                *("", "targets:", *(self._targets or example)),
                *("", "alerts:", *(slack if self._found.first_set("SLACK_WEBHOOK_URL") else _commented(slack)), _SMS),
                *("", "rules:  # These limits are guesses. Set each well above your usual spend.", *self._rules(), ""),
            ]
        )

    def _rules(self) -> list[str]:
        lines = []
        for number, (name, group) in enumerate(self._groups.items()):
            if number == 1:
                lines.append("  # These have rules of their own, since one rule must never see a call twice.")
            if not group.stop:
                lines.append("  # The next three only alert, until you give them a target: stop: [NAME]")
            stop = f", stop: [{', '.join(group.stop)}]" if group.stop else ""
            for rule, limit in (_LIMITS | {"burst": "rate: $20/h"} if name == "aws" else _LIMITS).items():
                title = f"{name}-{rule}" if number else rule
                lines.append(f"  {title}: {{sources: [{', '.join(group.sources)}], {limit}{stop}}}")
        return lines

    def _add_source(self, group: str, name: str, kind: str, remark: str) -> None:
        self._groups.setdefault(group, _Group()).sources.append(name)
        self._sources += [f"  {name}:  # {remark}", f"    type: {kind}"]

    def _add_target(self, group: str, program: str) -> None:
        self._groups[group].stop.append(program)
        self._targets += [f"  {program}:", "    type: process", f"    name: {program}"]
        self._targets += [f"    user: {_quoted(self._found.user)}", "    action: pause  # Loses no work. Or: kill."]

    def _add_logs(self) -> None:
        for kind, folders in self._found.logs.items():
            self.summary.append(f"{kind} logs in {' and '.join(map(str, folders))}")
            self._add_source("logs", kind, kind, "Its own logs, at API prices, also on a subscription.")
            self._sources.append(f"    path: [{', '.join(map(_quoted, folders))}]")
            self._add_target("logs", CODING_AGENTS[kind][0])

    def _add_providers(self) -> None:
        for kind, (setting, *variables) in _PROVIDERS.items():
            if variable := self._found.first_set(*variables):
                self.summary.append(f"{variable} is set")
                self._add_source("api", kind, kind, "What the provider itself reports.")
                self._sources.append(f"    {setting}: ${{{variable}}}")
            elif ordinary := self._found.first_set(f"{kind.upper()}_API_KEY"):
                self.summary.append(f"{ordinary} is set, but it takes an admin key to read usage. See the file.")
                source = [f"  {kind}:  # Make an admin key, and list this source in rules.", f"    type: {kind}"]
                self._sources += _commented([*source, f"    {setting}: ${{{variables[0]}}}"])
        if self._found.first_set("LITELLM_MASTER_KEY"):
            self.summary.append("LITELLM_MASTER_KEY is set")
            self._add_source("litellm", "litellm", "litellm", "The spend of each of the proxy's keys.")
            address = self._found.first_set("LITELLM_PROXY_API_BASE", "LITELLM_BASE_URL")
            self._sources.append(f"    base_url: {f'${{{address}}}' if address else 'http://localhost:4000'}")
            self._sources.append("    api_key: ${LITELLM_MASTER_KEY}")

    def _add_aws(self) -> None:
        if self._found.aws:
            self.summary.append("AWS is configured")
            self._add_source("aws", "ec2", "aws-ec2", "The list price of what runs, in every region.")
            target = ["  instances:  # Choose them by tag, and add this to the stop list of each rule on ec2."]
            self._targets += _commented([*target, "    type: ec2", "    tags: {owner: agent}"])

    def _add_running(self) -> None:
        """One with no logs of its own here is stopped only by rules that may see its spend."""
        group = next((name for name in ("api", "litellm") if name in self._groups), None)
        for program in self._found.running:
            has_target = any(program in each.stop for each in self._groups.values())
            self.summary.append(
                f"{program} is running" + (", but no source sees it" if not has_target and not group else "")
            )
            if group and not has_target:
                self._add_target(group, program)


def _commented(lines: list[str]) -> list[str]:
    return [f"  # {line[2:]}" for line in lines]


def _quoted(value: object) -> str:
    return str(value) if re.fullmatch(r"[\w/][\w/.-]*", str(value)) else json.dumps(str(value), ensure_ascii=False)
