from tests.support.agent_stores import GeminiCli
from tests.support.entries import opencode


def entry(bench):
    return opencode.entry(bench, GeminiCli)
