import os
import subprocess
import sys
import textwrap
from contextlib import closing

import pytest

from tests.exec import servers
from tests.gateway.conftest import provider
from tests.support import fast_loop
from tests.support.host import PROGRAM

__all__ = ["provider"]

PRELUDE = f"""\
import os, signal, subprocess, sys, time
sys.path.insert(0, {os.path.dirname(fast_loop.__file__)!r})
from fast_loop import call
def ask(): return call("gpt-4-turbo", [{{"role": "user", "content": "Hi"}}])
"""


class Exec:
    def __init__(self, host, provider):
        self.host = host
        self.env = {"OPENAI_BASE_URL": f"{provider.url}/v1", "ANTHROPIC_BASE_URL": provider.url}
        self.env |= {"OPENAI_API_KEY": "dummy", "ANTHROPIC_API_KEY": "dummy", "LANGSMITH_TRACING": "false"}

    def script(self, code):
        path = self.host.folder / self.host.agent
        path.write_text(PRELUDE + textwrap.dedent(code))
        return [sys.executable, "-u", str(path)]

    def start(self, flags, command, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL} | options
        line = [*PROGRAM, "exec", *flags.split(), "--", *command]
        return self.host.spawn(line, self.env, text=True, **options)

    def __call__(self, flags, command, **options):
        process = self.start(flags, command, **options)
        self.out, self.err = process.communicate(timeout=100)
        return process.returncode


@pytest.fixture
def run(host, provider):
    return Exec(host, provider)


@pytest.fixture
def plain_environment(monkeypatch, tmp_path):
    """Without this machine's own proxies, certificates and package settings."""
    for name in list(os.environ):
        if any(word in name.upper() for word in ("PROXY", "CERT", "_CA", "PIP_", "NPM_", "GIT_", "XDG_")):
            monkeypatch.delenv(name)
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("NPM_CONFIG_GLOBALCONFIG", os.devnull)


@pytest.fixture
def site(tmp_path):
    with closing(servers.site(tmp_path / "site")) as made:
        yield made
