"""The fast loop at its real speed, over TLS, against a provider that reports five minutes late. For `private`."""

import os
import ssl
import subprocess
import sys
import time

import psutil

from spend_watchdog.demo.loopback import Loopback
from spend_watchdog.demo.standins import OpenAIStandIn
from tests.support import fast_loop
from tests.support.host import eventually
from tests.support.private import set_names
from tests.support.sped_up import CALL

HOST = "provider.test"
DELAY, THINKING = 300, 2

CONFIG = """
    sources:
      openai: {{type: openai, admin_key: dummy, base_url: "https://{host}/v1", every: {every}}}
      traffic: {{type: traffic, hosts: "{host}", priced_like: openai}}
    targets:
      pause: {{type: process, name: fast_loop.py, action: pause}}
      kill: {{type: process, name: fast_loop.py}}
    rules:
      early: {{sources: traffic, spend: $50, within: 10m, stop: pause, resume_after: {resume_after}}}
      burst: {{sources: openai, spend: $50, within: 10m, stop: kill}}
"""


class LateProvider:
    """Starts the provider and the daemon. The provider has billed one call, hours ago, which gives the price."""

    def __init__(self, host, *, bills=True, thinking=THINKING, every="1m", resume_after="10m"):
        self.host, self.openai = host, OpenAIStandIn(delay=DELAY)
        self.openai.calls.append(time.time() - 5 * 3600)
        self.requests = 0

        def answer(request):
            is_call = request.path.endswith("/chat/completions")
            response = (self.openai if bills or not is_call else OpenAIStandIn())(request)
            if is_call:
                self.requests += 1
                time.sleep(thinking)
            return response

        set_names({"127.0.0.1": HOST})
        server = Loopback(answer)
        tls, accept = _certify(host.folder), server.get_request
        server.get_request = lambda: _wrapped(tls, *accept())
        server.handle_error = lambda *_: None  # Its clients get killed.
        self.address = f"{HOST}:{server.server_address[1]}"
        host.configure(CONFIG.format(host=self.address, every=every, resume_after=resume_after))
        host.start()
        host.until(lambda seen: all(source["state"] == "ok" for source in seen["sources"].values()))

    @property
    def billed(self):
        return (len(self.openai.calls) - 1) * CALL

    def launch(self, *options):
        command = [sys.executable, fast_loop.__file__, "processes", *options]
        self.agent = self.host.spawn(command, {"OPENAI_BASE_URL": f"https://{self.address}/v1"})

    def is_paused(self):
        return psutil.Process(self.agent.pid).status() == psutil.STATUS_STOPPED

    def pause_and_kill(self, *, wait_out_the_delay=False):
        """Gives the dollars billed at the pause. Unless told to wait, it skips the minutes in which nothing runs."""
        self.launch()
        eventually(self.is_paused, 120)
        time.sleep(2 * THINKING)
        at_the_pause = self.billed
        assert [incident["rule"] for incident in self.host.seen()["incidents"]] == ["early"]
        if not wait_out_the_delay:
            self.openai.delay = 0
        eventually(lambda: not self.host.alive("fast_loop.py"), 2 * DELAY)
        return at_the_pause


def _wrapped(tls, connection, address):
    return tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False), address


def _certify(folder):
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem"
    command = f"openssl req -x509 {key} -days 2 -subj /CN={HOST} -addext subjectAltName=DNS:{HOST} -out certificate.pem"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    os.environ["SSL_CERT_FILE"] = str(folder / "certificate.pem")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "certificate.pem", folder / "key.pem")
    return tls
