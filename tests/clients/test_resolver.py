"""A resolver that never answers. Nothing here asks a real one."""

import signal
import socket
import subprocess
import sys
from threading import Event

import pytest

from spend_watchdog.clients import http
from spend_watchdog.core.errors import Failure

SILENT_RESOLVER = """
import runpy, socket, threading

def never(*args, **options):
    print("asked", flush=True)
    threading.Event().wait()

socket.getaddrinfo = never
runpy.run_module("spend_watchdog", run_name="__main__")
"""


def test_a_request_ends_at_its_deadline_while_the_lookup_still_hangs(monkeypatch):
    released, answered = Event(), Event()

    def hang(*args):
        released.wait(60)
        answered.set()
        return []

    monkeypatch.setattr(socket, "getaddrinfo", hang)
    with pytest.raises(Failure, match="timed out"):
        http.request("the peer", "GET", "http://localhost:1/", deadline=0.3)
    assert not answered.is_set()
    released.set()


def test_a_lookup_that_fails_gives_its_reason(monkeypatch):
    def refuse(*args):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    with pytest.raises(Failure, match="not known"):
        http.request("the peer", "GET", "http://localhost:1/", deadline=30)


def test_sigterm_ends_the_daemon_while_a_lookup_hangs(host):
    host.configure("""
        sources: {api: {type: litellm, api_key: sk-dummy-0123456789, base_url: "http://localhost:1"}}
        rules: {r: {sources: api, spend: 10, within: 10m}}
    """)
    daemon = host.spawn([sys.executable, "-c", SILENT_RESOLVER, "run", "-c", str(host.config)], stdout=subprocess.PIPE)
    with daemon.stdout:
        assert daemon.stdout.readline() == b"asked\n"
        daemon.send_signal(signal.SIGTERM)
        assert daemon.wait(30) == 0
