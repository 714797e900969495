"""Slack on loopback: the Web API, Socket Mode, and people who press buttons and type commands."""

import asyncio
import json
import socket
from itertools import count
from threading import Thread

from aiohttp import web
from slack_sdk.models.blocks import Block

BOT_TOKEN, APP_TOKEN = "xoxb-1111-bot-secret", "xapp-1-A111-app-secret"
TICKET = "ticket-secret"
OPERATOR, STRANGER = "U0OWNER", "U0GUEST"


def buttons(message):
    """By label."""
    elements = [element for block in message.get("blocks", ()) for element in block.get("elements", ())]
    return {element["text"]["text"]: element for element in elements}


class Slack:
    def __init__(self, port=0):
        self.messages, self.updates, self.private, self.acks = [], [], [], []
        self.sockets = []  # Every one that was ever opened.
        self.refusal = None  # An error for `apps.connections.open` to give.
        self.handshake_status = None
        self.other_sockets = 0
        self._open_sockets = set()
        self._ids = count(1)
        self._loop = asyncio.new_event_loop()
        Thread(target=self._loop.run_forever, daemon=True).start()
        listener = socket.create_server(("127.0.0.1", port))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._on_loop(self._start(listener))

    def settings(self, operators=OPERATOR):
        tokens = f"token: {BOT_TOKEN}, app_token: {APP_TOKEN}"
        return f'{{type: slack, {tokens}, channel: "#ops", operators: [{operators}], base_url: "{self.url}/api"}}'

    def close(self):
        self.drop()
        self._on_loop(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def press(self, message, label, user=OPERATOR, **changes):
        """Gives the envelope."""
        payload = {
            "type": "block_actions",
            "user": {"id": user, "username": "ada", "team_id": "T1"},
            "actions": [buttons(message)[label] | {"action_ts": "2.0"} | changes],
            "container": {"type": "message", "channel_id": "C1", "message_ts": message["ts"]},
            "message": message,
        }
        return self._request("interactive", payload)

    def type(self, text, user=OPERATOR):
        return self._request(
            "slash_commands", {"user_id": user, "user_name": "ada", "command": "/watchdog", "text": text}
        )

    def send(self, frame, on=-1):
        send = self.sockets[on].send_bytes if isinstance(frame, bytes) else self.sockets[on].send_str
        self._on_loop(send(json.dumps(frame) if isinstance(frame, dict) else frame))

    def drop(self):
        """With no closing handshake, as when the network goes."""
        for each in self.sockets:
            self._loop.call_soon_threadsafe(each.cut)

    def _request(self, kind, payload):
        payload["response_url"] = f"{self.url}/respond/response-secret"
        envelope = {"type": kind, "envelope_id": f"e{next(self._ids)}", "payload": payload}
        self.send(envelope)
        return envelope

    def _on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _start(self, listener):
        app = web.Application()
        app.router.add_post("/api/apps.connections.open", self._open)
        app.router.add_post("/api/chat.{method}", self._chat)
        app.router.add_post("/respond/{secret}", self._respond)
        app.router.add_get("/link", self._link)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1, access_log=None)
        await self._runner.setup()
        await web.SockSite(self._runner, listener).start()

    async def _open(self, request):
        if error := self.refusal or (request.headers["Authorization"] != f"Bearer {APP_TOKEN}" and "invalid_auth"):
            return web.json_response({"ok": False, "error": error})
        return web.json_response({"ok": True, "url": f"{self.url.replace('http', 'ws')}/link?ticket={TICKET}"})

    async def _chat(self, request):
        assert request.headers["Authorization"] == f"Bearer {BOT_TOKEN}"
        message = await request.json()
        for block in Block.parse_all(message.get("blocks")):
            block.to_dict()  # Raises at what is past one of Slack's limits.
        if request.match_info["method"] == "update":
            assert message["channel"] == "C1"
            self.updates.append(message)
        else:
            self.messages.append(message := message | {"ts": f"{next(self._ids)}.0"})
        return web.json_response({"ok": True, "channel": "C1", "ts": message["ts"]})

    async def _respond(self, request):
        answer = await request.json()
        assert (answer["response_type"], answer["replace_original"]) == ("ephemeral", False)
        self.private.append(answer["text"])
        return web.Response(text="ok")

    async def _link(self, request):
        if self.handshake_status:
            return web.Response(status=self.handshake_status)
        link = web.WebSocketResponse()
        await link.prepare(request)
        link.cut = request.transport.abort
        connections = 1 + self.other_sockets + len(self._open_sockets)
        self._open_sockets.add(link)
        await link.send_json({"type": "hello", "num_connections": connections})
        self.sockets.append(link)
        async for frame in link:
            if frame.type == web.WSMsgType.TEXT:
                self.acks.append(json.loads(frame.data)["envelope_id"])
        self._open_sockets.discard(link)
        return link
