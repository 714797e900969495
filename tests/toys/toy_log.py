"""A log format: one line for each call."""

from spend_watchdog.core.usage import Usage
from spend_watchdog.sources.base.log_format import Call, LogFormat, time_of
from spend_watchdog.sources.base.log_source import AgentSettings


class ToyLog(LogFormat):
    agent = "Toy"
    program = "spend-watchdog-toy-agent"
    folders = ("logs",)

    @staticmethod
    def homes(user_home):
        return [user_home / ".toy"]

    def calls(self, record, state):
        usage = Usage(record["model"], {"input_tokens": record["tokens"]})
        return [Call(record["id"], time_of(record), None, (usage,))]


class ToyLogSettings(AgentSettings):
    format = ToyLog
