from tests.support.agent_stores import OpenClaw
from tests.support.entries import opencode


def entry(bench):
    return opencode.entry(bench, OpenClaw)
