"""A dialect: POST /ask with an engine and a question."""

from spend_watchdog.clients.usage.report import Report
from spend_watchdog.core.usage import Usage
from spend_watchdog.gateway.dialects.base import Dialect, Request


class Oracle(Dialect):
    provider = "bedrock"
    upstream = "http://127.0.0.1:1"
    variables = ("ORACLE_URL",)
    hosts = ()
    metered = r"/ask$"
    free = r"/ping$"

    def describe(self, path, body):
        return Request(body.get("engine"), stream=False, max_output=1)

    def usage(self, reply):
        return Report((Usage(reply["engine"], {"input_tokens": reply["words"]}),))

    def error(self, rejection):
        return {"sorry": str(rejection)}
