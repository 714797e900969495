import os
from contextlib import ExitStack, closing

import pytest

from spend_watchdog.config import variables
from spend_watchdog.core import text
from spend_watchdog.demo.loopback import Loopback
from tests.support.host import Host
from tests.support.world import World


def pytest_itemcollected(item):
    if item.nodeid.startswith("tests/real/"):
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def sealed_environment(tmp_path_factory, monkeypatch):
    """No test sees this machine's home folder, credentials, proxies or time zone."""
    outside = ("AWS_", "OPENAI_", "ANTHROPIC_", "OPENROUTER_", "CLAUDE_", "CODEX_", "TWILIO_", "XDG_", "SPEND_")
    for name in list(os.environ):
        if name.startswith(outside) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("CREDENTIALS_DIRECTORY", "NOTIFY_SOCKET", "JOURNAL_STREAM", "SUDO_USER"):
        monkeypatch.delenv(name, raising=False)
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "DBUS_SESSION_BUS_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("TZ", "UTC")
    monkeypatch.setenv("PYDANTIC_DISABLE_PLUGINS", "1")  # Or each start would search all the test packages for some.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")  # A test that forgets its stand-in reaches no AWS.
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
    monkeypatch.setattr(text, "_secrets", ())  # One test's dummy secret may be another's ordinary word.
    monkeypatch.setattr(variables, "_used", {})
    previous = os.umask(0o022)
    yield
    os.umask(previous)


@pytest.fixture
def serve():
    """Serve a stand-in on loopback, and give its URL."""
    with ExitStack() as stack:
        yield lambda stand_in: stack.enter_context(closing(Loopback(stand_in))).url


@pytest.fixture
def host(tmp_path):
    with closing(Host(tmp_path)) as made:
        yield made


@pytest.fixture
def world(tmp_path):
    with closing(World(tmp_path)) as made:
        yield made
