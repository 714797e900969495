"""SIGHUP, with a real daemon."""

import json
import signal
import socket
import threading
from urllib.request import Request, urlopen

import psutil

from spend_watchdog.demo.standins import OpenAIStandIn, SlackStandIn
from tests.support import faults
from tests.support.host import eventually


def config(host, slack, source="log", rule="burst", limit=50):
    return f"""
        sources: {{{source}: {{type: usage-log, path: usage.jsonl}}}}
        targets: {{workers: {{type: process, name: {host.agent}, action: pause}}}}
        alerts: {{team: {{type: slack, webhook_url: "{slack}/hook"}}}}
        rules: {{{rule}: {{sources: {source}, spend: {limit}, within: 10m, stop: workers}}}}
    """


def reload(host, text):
    host.configure(text)
    host.daemon.send_signal(signal.SIGHUP)


def test_a_bad_file_leaves_the_old_config_running_and_a_good_one_takes_over(host, serve):
    url = serve(slack := SlackStandIn())
    host.configure(config(host, url))
    agent = psutil.Process(host.launch().pid)
    host.start()
    host.spend(30)
    reload(host, config(host, url, limit="lots"))
    host.until(lambda seen: "not reloaded" in str(seen["faults"]))
    assert "config.yaml:6: rules.burst.spend" in eventually(lambda: slack.messages)[0]["text"]
    host.config.write_text("state_dir: elsewhere\n" + config(host, url).replace("\n        ", "\n"))
    host.daemon.send_signal(signal.SIGHUP)
    seen = host.until(lambda seen: "state_dir has changed" in str(seen["faults"]) and seen["rules"]["burst"]["value"])
    assert (seen["rules"]["burst"]["limit"], seen["incidents"]) == (50_000_000, [])

    reload(host, config(host, url, source="calls", rule="tight", limit=20))
    seen = host.until(lambda seen: seen["incidents"] and seen["incidents"][0]["targets"] == {"workers": "stopped"})
    assert (seen["rules"]["tight"]["value"], seen["faults"], agent.status()) == (30_000_000, [], "stopped")

    reload(
        host, "sources: {calls: {type: usage-log, path: usage.jsonl}}\nrules: {r: {sources: calls, calls: 9, per: day}}"
    )
    host.until(lambda seen: list(seen["rules"]) == ["r"])
    assert "Restored" in host.cli("resume", "tight").stdout
    assert agent.status() != "stopped"


def test_a_reload_sends_no_alert_twice_and_leaves_no_poll_behind(host, serve):
    slack, openai, gate = faults.Flaky(SlackStandIn()), faults.Flaky(OpenAIStandIn()), threading.Event()
    slack.fault = lambda request: not gate.wait(30)
    text = config(host, serve(slack))
    extra = f'api: {{type: openai, admin_key: sk-admin-x, every: 1s, base_url: "{serve(openai)}"}}, log:'
    host.configure(text.replace("log:", extra, 1))
    host.start()
    host.spend(60)
    eventually(lambda: slack.requests)
    reload(host, text)
    threading.Timer(0.5, gate.set).start()
    host.until(lambda seen: list(seen["sources"]) == ["log"] and not seen["alerts"]["team"]["waiting"])

    def polled_by(seconds):
        read = host.seen()["sources"]["log"]["last_read"]
        host.until(lambda seen: seen["sources"]["log"]["last_read"] > read + seconds)
        return len(openai.requests)

    assert polled_by(0.5) == polled_by(1.5)
    assert len(slack.requests) == 1


def test_a_renamed_gateway_gets_its_port_back_and_keeps_its_count(host, serve):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    text = f"""
        sources: {{NAME: {{type: gateway, listen: "{address}", upstream: "{serve(OpenAIStandIn())}", api: openai}}}}
        rules: {{r: {{sources: NAME, calls: 50, within: 1h}}}}
    """
    body = json.dumps({"model": "gpt-4-turbo", "messages": [{"role": "user", "content": "hi"}]}).encode()
    host.configure(text.replace("NAME", "first"))
    host.start()
    for calls, name in enumerate(["second", "third"], 1):
        reload(host, text.replace("NAME", name))
        host.until(lambda seen, name=name: seen["sources"].get(name, {}).get("state") == "ok")
        urlopen(Request(f"http://{address}/v1/chat/completions", body, {"Content-Type": "application/json"})).close()
        host.until(lambda seen, calls=calls: seen["rules"]["r"]["value"] == calls)
