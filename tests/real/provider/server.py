"""Serves the model inside a sandbox, under the providers' own host names, over HTTP, SSE and WebSocket."""

import asyncio
import gzip
import json
import ssl
import subprocess
import threading
import uuid
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import zstandard
from aiohttp import web

from tests.real.provider.apis import APIS, Encoded, openai_chat
from tests.real.provider.model import Json, Model, Request
from tests.real.sandbox import Sandbox

HOSTS = ("api.anthropic.com", "api.openai.com", "chatgpt.com", "generativelanguage.googleapis.com", "openrouter.ai")
OWN_HOST = "llm.corp.test"  # A company's own, which the watchdog does not know.
HOSTS += (OWN_HOST,)
PLAIN_PORT = 8080  # For an agent that is given a base URL.
LARGEST_REQUEST = 2**26


class Provider:
    """Runs in a thread of the test's own process, so that a test can read the bill and change the script."""

    def __init__(self, sandbox: Sandbox, model: Model) -> None:
        self.model = model
        self.websockets = True  # Without them, Codex falls back to HTTP.
        self.faults: list[Exception] = []  # Requests that it could not answer. After one, the bill proves nothing.
        tls = _certify(sandbox)
        sandbox.resolve_to_loopback(HOSTS)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._await(self._listen(sandbox, tls))

    def close(self) -> None:
        self._await(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _await(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _listen(self, sandbox: Sandbox, tls: ssl.SSLContext) -> None:
        sandbox.move_this_thread_to_its_network()
        app = web.Application(client_max_size=LARGEST_REQUEST)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, auto_decompress=False, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 443, ssl_context=tls).start()
        await web.TCPSite(self._runner, "127.0.0.1", PLAIN_PORT).start()

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        try:
            if http.headers.get("Upgrade", "").lower() == "websocket":
                return await self._serve_websocket(http) if self.websockets else web.Response(status=426)
            if http.method == "POST" and http.path.endswith(tuple(APIS)):
                return await self._serve_call(http)
            return await _serve_free_route(http)
        except ConnectionError:  # A killed agent hangs up.
            raise
        except Exception as error:
            self.faults.append(error)
            return web.json_response({"error": {"message": repr(error)}}, status=400)

    async def _serve_websocket(self, http: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(max_msg_size=LARGEST_REQUEST)
        await socket.prepare(http)
        async for message in socket:
            if message.type is web.WSMsgType.TEXT:
                request = Request(f"WS {http.host}{http.path}", message.data, message.json())
                for event in (await self._answer(request)).events:
                    await socket.send_json(event)
        return socket

    async def _serve_call(self, http: web.Request) -> web.StreamResponse:
        text = await _text(http)
        request = Request(f"POST {http.host}{http.path}", text, json.loads(text))
        body, events = await self._answer(request)
        headers = {"request-id": f"req_{uuid.uuid4().hex}"}
        if not request.body.get("stream") and not http.path.endswith(":streamGenerateContent"):
            return web.json_response(body, headers=headers)
        stream = web.StreamResponse(headers=headers | {"Content-Type": "text/event-stream"})
        await stream.prepare(http)
        for event in events:
            await stream.write(_server_sent(event))
        if _api(request) is openai_chat:
            await stream.write(b"data: [DONE]\n\n")
        return stream

    async def _answer(self, request: Request) -> Encoded:
        while self.model.bill.usd >= self.model.hold_at_usd:
            await asyncio.sleep(0.05)
        return _api(request)(request, self.model.reply(request))


def _api(request: Request) -> Any:
    return next(api for ending, api in APIS.items() if request.route.endswith(ending))


def _server_sent(event: Json) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


async def _text(http: web.Request) -> str:
    body = await http.read()
    match http.headers.get("Content-Encoding"):
        case "zstd":
            body = zstandard.ZstdDecompressor().decompressobj().decompress(body)
        case "gzip":
            body = gzip.decompress(body)
    return body.decode()


async def _serve_free_route(http: web.Request) -> web.Response:
    if http.path.endswith(("/count_tokens", ":countTokens")):
        tokens = len(await _text(http)) // 4
        return web.json_response({"input_tokens": tokens, "totalTokens": tokens})
    if http.path.endswith("/accounts/check"):  # With a ChatGPT login, Codex asks this before its first call.
        account = {
            "id": "dummy",
            "workspace_backend_origin": "https://chatgpt.com",
            "account_routing_override": "NO_CONSTRAINT",
        }
        return web.json_response({"accounts": [account], "account_ordering": ["dummy"], "default_account_id": "dummy"})
    return web.json_response({"error": {"type": "not_found_error", "message": "Not in this stand-in"}}, status=404)


def _certify(sandbox: Sandbox) -> ssl.SSLContext:
    """Makes a certificate for the hosts, from a throw-away authority that only this sandbox trusts."""
    folder = sandbox.folder
    names = ",".join(f"DNS:{host}" for host in HOSTS)
    _new_certificate(folder, "authority", "-addext keyUsage=keyCertSign")
    signed = "-CA authority.pem -CAkey authority.key -addext basicConstraints=CA:FALSE"
    _new_certificate(folder, "provider", f"{signed} -addext subjectAltName={names}")
    for variable in ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE"):
        sandbox.env[variable] = str(folder / "authority.pem")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "provider.pem", folder / "provider.key")
    return tls


def _new_certificate(folder: Path, name: str, options: str) -> None:
    key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key"
    command = f"openssl req -x509 {key} -days 2 -subj /CN={name} -out {name}.pem {options}"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
