"""The gateway as a source of the real daemon."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from spend_watchdog.config.document import ConfigError
from spend_watchdog.config.load import load
from tests.support.host import eventually, free_port

KEY, PROMPT = "sk-dummy-never-to-be-stored", "a prompt never to be stored"


def configure(host, provider, port, limit=5, mode="enforce"):
    host.configure(f"""
        mode: {mode}
        sources:
          gw: {{type: gateway, listen: "127.0.0.1:{port}", upstream: "{provider.url}/v1", every: 1s}}
        targets:
          workers: {{type: process, name: {host.agent}}}
        rules:
          cap: {{sources: gw, spend: {limit}, within: 1h, stop: workers}}
          loop: {{sources: gw, repeats: 100, within: 1h}}
    """)


def call(port):
    body = {"model": "gpt-4-turbo", "max_tokens": 1500, "messages": [{"role": "user", "content": PROMPT}]}
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    return httpx2.post(url, json=body, headers={"Authorization": f"Bearer {KEY}"}, timeout=60).status_code


def test_a_crash_forgets_nothing_and_the_limit_stops_the_agent(host, provider):
    configure(host, provider, port := free_port())
    host.start()
    assert [call(port), call(port)] == [200, 200]
    provider.go.clear()
    with ThreadPoolExecutor() as pool:
        pool.submit(call, port)
        eventually(lambda: provider.open)
        checked = host.json("check")
        assert (checked["sources"]["gw"]["state"], checked["rules"]["cap"]["value"]) == ("ok", 1.69)
        host.crash()
    provider.go.set()
    host.start()
    assert host.json()["rules"]["cap"]["value"] == 2.535
    agent = host.launch()
    assert [call(port) for _ in range(3)] == [200, 200, 402]
    assert (agent.wait(30), provider.billed) == (-signal.SIGKILL, 4.225)
    assert host.cli("resume", "cap").returncode == 0
    assert call(port) == 200
    for garbage in (f"Authorization : {KEY}", f"Authorization: {KEY * 400}", f"Content-Length: 0\r\n\r\n{PROMPT}"):
        with socket.create_connection(("127.0.0.1", port), timeout=30) as client:
            client.sendall(f"POST /v1/files?key={KEY} HTTP/1.1\r\nHost: x\r\n{garbage}\r\n\r\n".encode())
            assert b" 400 " in client.recv(100)
    kept = b"".join(
        path.read_bytes() for path in host.folder.rglob("*") if path.is_file() and path.stat().st_size < 2**22
    )
    assert not any(text.encode() in kept for text in (KEY, PROMPT, "Checked it"))


def test_a_proxy_that_is_no_url_is_blindness(start, monkeypatch):
    monkeypatch.setattr("spend_watchdog.clients.proxies.getproxies", lambda: {"https": "http://a:b#c@127.0.0.1:1"})
    gateway = start(upstream="https://llm.test/v1")
    error = eventually(lambda: gateway.status()["sources"]["gw"]["error"])
    assert error.startswith("the proxy for https is not a URL")


def test_a_port_that_is_taken_is_blindness_and_a_reload_or_an_end_frees_its_own(host, provider):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        configure(host, provider, port := taken.getsockname()[1])
        host.start()
        seen = host.until(lambda seen: seen["sources"]["gw"]["state"] == "blind")
        assert seen["sources"]["gw"]["error"] == f"cannot listen on 127.0.0.1:{port}: Address already in use"
    host.until(lambda seen: seen["sources"]["gw"]["state"] == "ok")
    assert call(port) == 200
    configure(host, provider, port, limit=7)
    host.daemon.send_signal(signal.SIGHUP)
    host.until(lambda seen: seen["rules"]["cap"]["limit"] == 7_000_000)
    provider.go.clear()
    with ThreadPoolExecutor() as pool:
        pool.submit(call, port)
        eventually(lambda: provider.open)
        host.daemon.terminate()
        assert host.daemon.wait(30) == 0
    assert host.json()["rules"]["cap"]["value"] == 1.69
    assert "Traceback" not in host.log()


def test_a_reload_cuts_no_call_at_an_unchanged_gateway_and_charges_it_once(host, provider):
    configure(host, provider, port := free_port(), mode="dry-run")
    host.start()
    provider.go.clear()
    with ThreadPoolExecutor() as pool:
        in_flight = pool.submit(call, port)
        eventually(lambda: provider.open)
        for limit, mode in [(7, "dry-run"), (2, "enforce")]:
            configure(host, provider, port, limit, mode)
            host.daemon.send_signal(signal.SIGHUP)
            host.until(lambda seen, limit=limit: seen["rules"]["cap"]["limit"] == limit * 1_000_000)
        provider.go.set()
        assert in_flight.result() == 200
    assert [call(port), call(port)] == [200, 402]
    assert host.json()["rules"]["cap"]["value"] == provider.billed == 1.69


def test_a_config_with_a_gateway_loads_without_aiohttp():
    code = "import sys, spend_watchdog.sources.gateway; sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def loaded(host, *gateways, sources="a"):
    listed = "\n".join(f"  {name}: {{type: gateway, {text}}}" for name, text in zip("ab", gateways, strict=False))
    host.configure(f"sources:\n{listed}\nrules:\n  cap: {{sources: [{sources}], calls: 1, per: day}}")
    return load(host.config)


@pytest.mark.parametrize("typed", ["8080", ":8080", "localhost:8080", "127.0.0.1:8080", "http://127.0.0.1:8080/v1"])
def test_it_listens_on_loopback_however_the_port_is_typed(host, typed):
    assert loaded(host, f'listen: "{typed}"').sources["a"].listen == ("127.0.0.1", 8080)


def test_listening_beyond_loopback_is_warned_of(host):
    assert any("plain HTTP" in caution for caution in loaded(host, "listen: '0.0.0.0:8080'").cautions)


@pytest.mark.parametrize(
    ("gateways", "message"),
    [
        (["listen: 70000"], "is not a port"),
        (["listen: localhost"], "is not a port"),
        (["api: cohere"], "is not a choice"),
        (["listen: 80, upstream: 'http://localhost:80/v1'"], "this gateway itself"),
        (["upstream: 'https://me:secret@llm.example'"], "no password"),
        (["api: openai", "api: anthropic"], 'taken by source "a"'),
        (["listen: 81", "listen: 82, upstream: 'http://127.0.0.1:81/v1'"], "report the same spend"),
    ],
)
def test_config_mistakes_name_their_cause(host, gateways, message):
    with pytest.raises(ConfigError, match=message):
        loaded(host, *gateways, sources=", ".join("ab"[: len(gateways)]))
