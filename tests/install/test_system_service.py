"""The system-wide install, in a container that boots systemd, with an agent under another user.

It needs root, systemd-nspawn, and a Debian root whose python3 has this Python's version. The root is never written:

    debootstrap --variant=minbase --include=systemd,dbus,polkitd,libpam-systemd,procps,python3,sudo \\
        bookworm /var/tmp/root
    SCRATCH_ROOT=/var/tmp/root pytest tests/install/test_system_service.py
"""

import json
import os
import shutil
import subprocess
import sysconfig
import textwrap
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.host import eventually
from tests.support.manager import CHECKOUT, STUBBORN, own_cgroup

ROOT = os.environ.get("SCRATCH_ROOT")
pytestmark = [
    pytest.mark.skipif(not ROOT or not shutil.which("systemd-nspawn"), reason="needs SCRATCH_ROOT and systemd-nspawn"),
    pytest.mark.timeout(300),
]

BOOT = """
mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /sys/fs/cgroup; mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir /run/upper /run/work /run/root
mount -t overlay overlay -o "lowerdir=$0,upperdir=/run/upper,workdir=/run/work" /run/root
for unit in systemd-sysctl systemd-binfmt systemd-modules-load modprobe@; do
    ln -sf /dev/null "/run/root/etc/systemd/system/$unit.service"
done
SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1 exec systemd-nspawn --quiet -D /run/root --private-network --register=no \
    --keep-unit --link-journal=no --resolv-conf=off --timezone=off --console=passive \
    --bind-ro="$1:/opt/libraries" --bind-ro="$2:/opt/checkout" --boot
"""

CONFIG = """\
timezone: UTC
sources:
  log: {type: usage-log, path: /home/agent/usage.jsonl}
targets:
  units: {type: systemd, units: [agent, "worker@*"]}
  loose: {type: process, name: loose_agent.py}
  group: {type: process, cgroup: /system.slice/grouped.service}
alerts:
  team: {type: slack, webhook_url: "${HOOK}"}
rules:
  burst: {sources: log, spend: 5, within: 10m, stop: [units, loose, group]}
"""

SLACK = """
import threading
from spend_watchdog.demo.loopback import Loopback, Response
print(Loopback(lambda request: print(request.body, flush=True) or Response(b"ok")).url, flush=True)
threading.Event().wait()
"""


class Machine:
    def __init__(self, pid):
        self._enter = ["nsenter", f"--target={pid}", "--all", "--root", "--wd"]

    def run(self, script, user="root", text=None):
        line = [*self._enter, "runuser", "-u", user, "--", "sh", "-ec", script]
        env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
        return subprocess.run(line, input=text or "", capture_output=True, text=True, env=env, timeout=120)

    def __call__(self, script, **options):
        done = self.run(script, **options)
        assert done.returncode == 0, done.stdout + done.stderr + self.run("journalctl -n 30 -u spend-watchdog").stdout
        return done.stdout.strip()

    def write(self, path, text, user="root"):
        self(f"cat >{path}", text=textwrap.dedent(text), user=user)

    def show(self, unit, name):
        return self(f"systemctl show --value -p {name} {unit}")

    def targets(self):
        incidents = json.loads(self.run("spend-watchdog status --json").stdout)["incidents"]
        return [state for incident in incidents for state in incident["targets"].values()]


@pytest.fixture
def machine():
    with own_cgroup() as (_, spawn):
        unshare = ["unshare", "--mount", "--pid", "--cgroup", "--net", "--ipc", "--uts", "--fork", "--mount-proc"]
        first = spawn([*unshare, "--kill-child", "sh", "-ec", BOOT, ROOT, sysconfig.get_path("purelib"), CHECKOUT])

        def init():
            with suppress(psutil.Error):
                return next((p.pid for p in psutil.Process(first.pid).children(True) if p.name() == "systemd"), None)

        made = Machine(eventually(init))
        eventually(lambda: made.run("systemctl is-active multi-user.target").returncode == 0, 60)
        made("python3 -m venv --without-pip /opt/venv; useradd --create-home agent")
        made("echo 127.0.0.1 $(uname -n) >>/etc/hosts")  # Or sudo complains.
        made.write("$(echo /opt/venv/lib/*/site-packages)/found.pth", "/opt/checkout/watchdog\n/opt/libraries\n")
        yield made


def test_from_install_to_removal(machine):
    for unit in ("agent", "worker@", "bystander"):
        machine.write(f"/etc/systemd/system/{unit}.service", STUBBORN + "User=agent\n")
    machine("umask 077; cd; touch usage.jsonl; echo 'import time; time.sleep(600)' >loose_agent.py", user="agent")
    machine.write("/root/slack.py", SLACK)
    machine.write("/root/config.yaml", CONFIG)
    machine("""
        chmod 700 /home/agent; systemctl daemon-reload; systemctl start agent worker@1 bystander
        systemd-run -u loose --uid=agent python3 /home/agent/loose_agent.py
        systemd-run -u grouped --uid=agent sleep 600
        systemd-run -u slack -p StandardOutput=file:/root/slack.log /opt/venv/bin/python /root/slack.py
    """)
    hook = eventually(lambda: machine.run("head -1 /root/slack.log").stdout.strip()) + "/the-secret-path"

    print(machine(f"HOOK={hook} /opt/venv/bin/python -m spend_watchdog install -c /root/config.yaml"))
    files = "find /etc /usr/local -type f -exec ls -l --time-style=+ {} + -exec cksum {} +"
    before = machine(files)
    machine("sudo spend-watchdog install")
    assert machine(files) == before
    assert machine("systemd-analyze verify --recursive-errors=no spend-watchdog.service 2>&1") == ""
    print(machine("systemd-analyze security --threshold=25 spend-watchdog.service | tail -1"))

    # The drill has the service's rights, not root's.
    drill = machine("sudo spend-watchdog drill")
    print(drill)
    assert "agent.service: systemd lets the watchdog manage it" in drill
    assert drill.endswith("The watchdog is armed.")
    assert "DRILL" in machine("cat /root/slack.log")
    machine("mv /etc/polkit-1/rules.d/50-spend-watchdog.rules /root; systemctl restart polkit")
    for command in ("drill", "check"):
        done = machine.run(f"sudo spend-watchdog {command}")
        assert (done.returncode, "agent.service: not permitted" in done.stdout) == (1, True)
    machine("sudo spend-watchdog install; sudo spend-watchdog check")
    for refused in ("stop bystander", "kill bystander", "start worker@2", "restart agent"):
        assert "authentication required" in machine.run(f"systemctl {refused}", user="spend-watchdog").stderr

    # The agent's user is kept out.
    daemon = machine.show("spend-watchdog", "MainPID")
    for script in (
        f"kill {daemon}",
        "systemctl stop spend-watchdog",
        "cat /etc/spend-watchdog/credentials/HOOK",
        "cat /run/credentials/spend-watchdog.service/HOOK",
        f"cat /proc/{daemon}/environ",
        "echo >>/etc/spend-watchdog/config.yaml",
        "touch /var/lib/spend-watchdog/1.request",
        "spend-watchdog resume --all -c /etc/spend-watchdog/config.yaml",
    ):
        done = machine.run(script, user="agent")
        assert done.returncode and any(word in done.stderr for word in ("denied", "not permitted", "authentication")), (
            script
        )

    # A trip, and the stop holds.
    machine(f"""echo '{{"time": {time.time()}, "usd": 6}}' >>~/usage.jsonl""", user="agent")
    eventually(lambda: machine.targets() == ["stopped"] * 3)
    assert machine("ps -u agent -o unit= | sort -u") == "bystander.service"
    checked = machine.run("sudo spend-watchdog check --json")
    assert (checked.returncode, json.loads(checked.stdout)["rules"]["burst"]["value"]) == (3, 6)
    assert "burst tripped" in machine("sudo spend-watchdog ack; sudo spend-watchdog report")
    assert "still held" in machine.run("sudo spend-watchdog install --remove").stderr
    machine("systemctl stop spend-watchdog; systemctl start agent worker@1")
    assert machine("ps -u agent -o unit= | sort -u") == "bystander.service"

    # With no daemon, root writes the state, and the service can still use all of it.
    machine("sudo spend-watchdog resume burst; systemctl start agent")
    assert machine.show("agent", "ActiveState") == "active"
    assert machine("find /var/lib/spend-watchdog ! -user spend-watchdog") == ""
    machine("systemctl start spend-watchdog; sudo spend-watchdog status")

    # With the daemon running, too.
    machine(f"""echo '{{"time": {time.time()}, "usd": 7}}' >>~/usage.jsonl""", user="agent")
    eventually(lambda: machine.targets() == ["stopped"] * 3)
    assert "Restored: agent.service" in machine("sudo spend-watchdog resume burst; sudo spend-watchdog status")
    assert machine("find /var/lib/spend-watchdog ! -user spend-watchdog") == ""

    # A bad file fails the reload, and the daemon runs on.
    daemon = machine.show("spend-watchdog", "MainPID")
    machine("echo 'mode: of' >>/etc/spend-watchdog/config.yaml")
    assert machine.run("systemctl reload spend-watchdog").returncode
    machine("sed -i 's/mode: of/mode: dry-run/' /etc/spend-watchdog/config.yaml; systemctl reload spend-watchdog")
    eventually(lambda: '"dry-run"' in machine.run("spend-watchdog status --json").stdout)
    assert machine.show("spend-watchdog", "MainPID") == daemon
    assert "the-secret-path" not in machine("journalctl -u spend-watchdog; systemctl cat spend-watchdog")

    print(machine("sudo spend-watchdog install --remove"))
    assert machine("find /etc /usr/local -name '*spend-watchdog*'") == "/etc/spend-watchdog"
    assert machine("find /etc /var/lib -nouser -o -nogroup") == ""
    assert machine.run("id spend-watchdog").returncode
