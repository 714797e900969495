"""What the daemon needs where there is no systemd, no sudo and nobody to send a signal."""

import os
import socket
import warnings
from contextlib import closing, suppress
from urllib.error import HTTPError
from urllib.request import urlopen

import tzlocal.unix

from spend_watchdog.cli.common import load_config
from spend_watchdog.config import locations
from spend_watchdog.daemon import metrics
from spend_watchdog.daemon.snapshot import snapshot
from tests.support.host import PROGRAM, eventually, free_port
from tests.support.world import PARTS

BURST = "burst: {sources: api, spend: 50, within: 10m, stop: workers}"
CONFIG = "sources: {log: {type: usage-log, path: usage.jsonl}}\nrules: {NAME: {sources: log, spend: 5, per: day}}\n"


def test_healthz_follows_the_loop_and_not_the_rules(world, monkeypatch):
    world.configure(BURST)
    world.spend(60)
    world.run(20)
    port = free_port()

    def health():
        with suppress(OSError):
            try:
                with urlopen(f"http://127.0.0.1:{port}/healthz") as answer:
                    return answer.status
            except HTTPError as error:
                with error:
                    return error.code

    with closing(metrics.Metrics(("127.0.0.1", port))) as server:
        server.show(snapshot(world.engine, running=True))
        assert eventually(health) == 200
        monkeypatch.setattr(metrics, "_HUNG_AFTER", 0)
        assert health() == 503


def test_a_swapped_config_map_is_loaded_without_a_signal(host):
    def publish(name):
        """As the kubelet does it."""
        (host.folder / name).mkdir()
        (host.folder / name / "config.yaml").write_text("state_dir: state\n" + CONFIG.replace("NAME", name))
        (host.folder / "..new").symlink_to(name)
        (host.folder / "..new").replace(host.folder / "..data")

    publish("first")
    host.config.symlink_to("..data/config.yaml")
    with open(host.folder / "daemon.log", "ab") as log:
        host.daemon = host.spawn([*PROGRAM, "run", "--watch-config", "-c", str(host.config)], stderr=log)
    host.until(lambda seen: list(seen["rules"]) == ["first"])
    publish("second")
    host.until(lambda seen: list(seen["rules"]) == ["second"])


def test_a_user_with_no_config_gets_the_one_in_etc_and_a_host_with_no_zone_no_warning(tmp_path, monkeypatch):
    (system := tmp_path / "config.yaml").write_text(CONFIG.replace("NAME", "daily"))
    monkeypatch.setattr(locations, "SYSTEM_CONFIG", system)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.delenv("TZ")
    monkeypatch.setattr(tzlocal, "get_localzone", lambda: tzlocal.unix._get_localzone(str(tmp_path)))
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        assert (load_config(None, secrets=False).path, shown) == (system, [])


def test_an_alert_names_the_watchdog_and_the_command_that_reaches_it(world, monkeypatch):
    monkeypatch.setenv("SPEND_WATCHDOG_COMMAND_PREFIX", "docker exec {hostname}")
    monkeypatch.setenv("SPEND_WATCHDOG_CONFIG", str(world.folder / "config.yaml"))
    world.configure(BURST, f"hostname: prod-eu\n{PARTS}")
    world.spend(60)
    world.run(20)
    (alert,) = world.team.alerts
    assert alert.host == "prod-eu"
    assert alert.commands == (f"docker exec {socket.gethostname()} spend-watchdog resume burst",)
