"""The main job end to end: the real daemon, real processes, and stand-ins on loopback."""

import html
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.units import dollars
from spend_watchdog.daemon import control
from spend_watchdog.daemon.snapshot import RuleView
from spend_watchdog.demo import runaway
from spend_watchdog.demo.loopback import Loopback
from spend_watchdog.demo.standins import OpenAIStandIn, SlackStandIn, TwilioStandIn
from spend_watchdog.host import processes

Style = Literal["step", "spend", "slack", "sms", "good"]

_WORKERS = 4
_PAUSE = 0.4  # The real incident's 2 s, sped up.
_CALL = 845_000
_BAR = 30

_CONFIG = """\
state_dir: state
sources:
  openai: {{type: openai, admin_key: sk-admin-demo, base_url: "{openai}/v1", every: 1s}}
targets:
  workers: {{type: process, name: {agent}}}
alerts:
  team: {{type: slack, webhook_url: "{slack}/services/demo-hook"}}
  phone:
    {{type: sms, account_sid: ACdemo, auth_token: demo-token, from: "+12025550100", to: "+12025550123",
     base_url: "{twilio}", min_level: critical}}
rules:
  burst: {{sources: openai, spend: $50, within: 10m, warn_at: 50%, stop: workers}}
"""


class Demo:
    def __init__(self, say: Callable[[Style, str], None]) -> None:
        self._say = say
        self._openai, self._slack, self._twilio = OpenAIStandIn(), SlackStandIn(), TwilioStandIn()
        self._shown = {"slack": 0, "sms": 0, "spend": 0}
        self._stack = ExitStack()

    def run(self) -> None:
        """Raises Failure unless the workers really died."""
        with self._stack as stack:
            self._folder = Path(stack.enter_context(TemporaryDirectory(prefix="spend-watchdog-")))
            self._agent = self._folder / f"agent_{secrets.token_hex(4)}.py"  # A name that nothing else has.
            shutil.copy(runaway.__file__, self._agent)
            self._urls = {
                "openai": stack.enter_context(closing(Loopback(self._openai))).url,
                "slack": stack.enter_context(closing(Loopback(self._slack))).url,
                "twilio": stack.enter_context(closing(Loopback(self._twilio))).url,
            }
            self._play()

    def _play(self) -> None:
        self._say("step", "Starting the watchdog. Its one rule: at $50 in 10 minutes, kill the agent.")
        self._start_daemon()
        self._until("the daemon to read OpenAI's stand-in", lambda: self._rule() is not None)
        self._say("step", f"Starting an agent: {_WORKERS} workers stuck in a loop, at $0.845 a call.")
        agent = self._start_agent()
        self._until("the agent to be killed", lambda: _was_killed(agent), 20)
        self._until(
            "the rule to show as tripped", lambda: (rule := self._rule()) is not None and rule.state == "tripped"
        )
        self._say("good", "Killed: the agent and its workers are gone.")
        self._until("the alerts", self._alerts_shown)
        self._say("step", "Something starts the agent again, as cron would.")
        began, respawn = time.monotonic(), self._start_agent()
        self._until("the respawn to be killed", lambda: _was_killed(respawn))
        self._say("good", f"Killed again after {time.monotonic() - began:.1f} s. The stop holds until you resume.")
        bill = dollars(len(self._openai.calls) * _CALL)
        self._say("step", f"The bill: {bill}. Nobody stopped the real incident for 58 minutes, and it cost $5,847.")
        self._say("step", "Real OpenAI reports minutes late, so expect a later stop there; a usage log is this fast.")

    def _start_daemon(self) -> None:
        config = self._folder / "config.yaml"
        config.write_text(_CONFIG.format(agent=self._agent.name, **self._urls))
        config.chmod(0o600)
        log = self._stack.enter_context(open(self._folder / "daemon.log", "wb"))  # noqa: SIM115
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        command = [sys.executable, "-P", "-m", "spend_watchdog", "run", "-c", str(config)]
        self._daemon = subprocess.Popen(command, stderr=log, env=environment | {"no_proxy": "*"}, process_group=0)
        self._stack.callback(_end, self._daemon)

    def _start_agent(self) -> subprocess.Popen[bytes]:
        url = f"{self._urls['openai']}/v1/chat/completions"
        command = [sys.executable, "-I", str(self._agent), url, str(_WORKERS), str(_PAUSE)]
        agent = subprocess.Popen(command, stderr=subprocess.DEVNULL, process_group=0)
        self._stack.callback(_end, agent)
        return agent

    def _rule(self) -> RuleView | None:
        latest = control.read_status(self._folder / "state")
        return latest[0].rules["burst"] if latest and latest[0].sources["openai"].state == "ok" else None

    def _alerts_shown(self) -> bool:
        shown = self._slack.messages[: self._shown["slack"]]
        return bool(self._shown["sms"]) and any("tripped" in message["text"] for message in shown)

    def _until(self, what: str, happened: Callable[[], bool], patience: float = 15) -> None:
        give_up = time.monotonic() + patience
        while True:
            done = bool(self._daemon.poll() is None and happened())
            self._narrate(alerts=not done)
            if done:
                return
            if self._daemon.returncode is not None or time.monotonic() > give_up:
                log = (self._folder / "daemon.log").read_text().splitlines()[-3:]
                raise Failure(f"the demo failed, waiting for {what}. The daemon's log ends: {' | '.join(log)}")
            time.sleep(0.05)

    def _narrate(self, alerts: bool) -> None:
        if (rule := self._rule()) and rule.value > self._shown["spend"] and self._shown["spend"] < rule.limit:
            self._shown["spend"] = rule.value
            filled = min(_BAR, _BAR * rule.value // rule.limit)
            self._say("spend", f"[{'#' * filled}{'.' * (_BAR - filled)}] {rule.standing}")
        if not alerts:
            return
        for message in self._slack.messages[self._shown["slack"] :]:
            self._shown["slack"] += 1
            self._say("slack", html.unescape(message["text"]))
        for text in self._twilio.texts[self._shown["sms"] :]:
            self._shown["sms"] += 1
            self._say("sms", text["Body"])


def _left_of(leader: subprocess.Popen[bytes]) -> list[int]:
    return [proc.pid for proc in processes.scan().values() if proc.group == leader.pid]


def _was_killed(agent: subprocess.Popen[bytes]) -> bool:
    return agent.poll() == -signal.SIGKILL and not _left_of(agent)


def _end(leader: subprocess.Popen[bytes]) -> None:
    if leader.returncode is None or _left_of(leader):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()
