"""A real gateway and engine on a thread of the test, in front of the stand-in provider."""

import textwrap
from concurrent.futures import Future
from contextlib import closing
from threading import Thread

import anthropic
import httpx2
import openai
from aiohttp import web

from spend_watchdog.config.load import load
from spend_watchdog.daemon.runtime import LiveRuntime
from spend_watchdog.daemon.snapshot import snapshot
from spend_watchdog.engine.engine import Engine
from spend_watchdog.store.store import Store
from tests.support.host import eventually, free_port
from tests.support.model_provider import sse

KEY = "sk-dummy-key-of-the-agent"
HELLO = [{"role": "user", "content": "Hello"}]


def says(reply, headers=None):
    """A script for the provider, which answers every call with this object, or streams this list of events."""

    async def script(request):
        if isinstance(reply, list):
            return web.Response(body=b"".join(map(sse, reply)), content_type="text/event-stream", headers=headers)
        return web.json_response(reply, headers=headers)

    return script


class Running:
    def __init__(self, folder, upstream, rule="spend: $50", settings="", top=""):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        path = folder / "config.yaml"
        text = f"""\
            sources:
              gw: {{type: gateway, listen: {self.port}, upstream: "{upstream}", {settings}}}
            rules:
              cap: {{sources: gw, within: 1h, {rule}}}
            {top}"""
        path.write_text(textwrap.dedent(text))
        self.http = httpx2.Client(base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=30)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, http_client=self.http)
        self._runtime, self._ending = LiveRuntime(), False
        self._thread = Thread(target=self._run, args=[load(path)], daemon=True)
        self._thread.start()
        self.status()

    @property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key=KEY, http_client=self.http)

    def chat(self, **fields):
        return self.http.post("/v1/chat/completions", json={"model": "gpt-4-turbo", "messages": HELLO, **fields})

    def status(self):
        return self._on_loop(lambda: snapshot(self._engine, running=True).public())

    def charges(self):
        """Once no call is in flight."""
        eventually(lambda: not self.in_flight())
        return self._on_loop(lambda: [entry.charge for entry in self._engine.context.store.ledger.entries("gw", 0)])

    def spent(self):
        return sum(charge.usd for charge in self.charges()) / 1e6

    def in_flight(self):
        return self._on_loop(lambda: sum(k.startswith("call ") for k in self._engine.context.store.ledger.memo("gw")))

    def close(self):
        self.http.close()
        self._runtime.post(lambda: setattr(self, "_ending", True))
        self._thread.join()

    def _on_loop(self, call):
        result = Future()
        self._runtime.post(lambda: (self._engine.step(), result.set_result(call())))
        return result.result(30)

    def _run(self, config):
        with closing(self._runtime), closing(Store.open(None, writable=True)) as store:
            self._engine = Engine(config, store, self._runtime)
            with closing(self._engine):
                self._engine.inbox.take_now = lambda: self._runtime.while_idle(self._engine.admit)
                self._engine.start()
                while not self._ending:
                    self._runtime.turn(0.1)
                    self._engine.step()
