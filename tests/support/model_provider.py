"""A stand-in for OpenAI, Anthropic and Gemini that keeps the bill.

`python -m tests.support.model_provider [DELAY]` prints its URL.
Whatever it is sent, a call uses 80,000 tokens in and 1,500 out, which on gpt-4-turbo is $0.845.
"""

import asyncio
import json
import socket
import sys
import threading
from itertools import count

from aiohttp import web

WORDS = ["Checked", " it", " again."]


class Provider:
    def __init__(self, delay=0.0, keep=True):
        self.delay = delay  # Before each reply.
        self.pause = 0.0  # Between the events of a stream.
        self.tokens = lambda body: (80_000, 1_500)
        self.tool = lambda body: None  # The arguments with which the model calls `verify`, or None for words.
        self.compress = False
        self.script = None  # An async handler that answers first, unless it returns None.
        self.go = threading.Event()  # While clear, replies wait; streams after their first event.
        self.go.set()
        self.requests = []  # Method, path with query, headers and body.
        self.frames = []  # Those sent on a WebSocket, parsed.
        self.calls = self.open = self.most_open = 0
        self._micros = 0
        self._keep = keep
        self._ids = count(1)
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=[listener], daemon=True)
        self._thread.start()

    @property
    def billed(self):
        """In dollars, at gpt-4-turbo's prices. A call is billed as soon as it arrives."""
        return self._micros / 1e6

    def close(self):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self, listener):
        async def serve():
            handler = web.Server(self._handle, handler_cancellation=True)
            server = await self._loop.create_server(handler, sock=listener, backlog=1024)
            await self._closing.wait()
            server.close()
            for connection in handler.connections:
                if connection.transport:
                    connection.transport.abort()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())

    async def _handle(self, request):
        raw = await request.content.read()
        if self._keep:
            self.requests.append((request.method, request.raw_path, request.headers, raw))
        if self.script and (response := await self.script(request)) is not None:
            return response
        if request.path == "/bill":
            return web.json_response({"calls": self.calls, "usd": self.billed, "open": self.open})
        if request.headers.get("Upgrade") == "websocket":
            return await self._socket(request)
        name, _, verb = request.path.rpartition("/")[2].partition(":")
        shape = SHAPES.get(verb or name)
        if request.method != "POST" or shape is None:
            return web.json_response({"object": "list", "data": [], "input_tokens": 1})
        body = json.loads(raw)
        if verb:
            body |= {"model": name, "stream": verb.startswith("stream")}
        used = self._bill(body)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            if self.delay:
                await asyncio.sleep(self.delay)
            reply, events = shape(body, next(self._ids), self.tool(body), *used)
            return await (self._stream(request, events) if body.get("stream") else self._whole(reply))
        finally:
            self.open -= 1

    def _bill(self, body):
        used = self.tokens(body)
        self.calls += 1
        self._micros += used[0] * 10 + used[1] * 30
        return used

    async def _socket(self, request):
        """Responses over WebSocket. A steer starts another response, and a warm-up is free."""
        connection, body = web.WebSocketResponse(max_msg_size=0), {}
        connection.headers["x-codex-turn-state"] = "kept"
        await connection.prepare(request)

        async def answer(body, used):
            lane = {"stream_id": body["stream_id"]} if "stream_id" in body else {}
            for event in responses(body, next(self._ids), self.tool(body), *used)[1]:
                await connection.send_json(event | lane)
                await self._held()

        async with asyncio.TaskGroup() as group:
            async for message in connection:
                self.frames.append(frame := message.json())
                body = body if frame["type"] == "response.steer" else frame
                group.create_task(answer(body, (0, 0) if body.get("generate") is False else self._bill(body)))
        return connection

    async def _whole(self, reply):
        await self._held()
        response = web.json_response(reply)
        if self.compress:
            response.enable_compression()
        return response

    async def _stream(self, request, events):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        if self.compress:
            response.enable_compression()
        await response.prepare(request)
        for event in events:
            await response.write(sse(event))
            await self._held()
            if self.pause:
                await asyncio.sleep(self.pause)
        return response

    async def _held(self):
        while not self.go.is_set():
            await asyncio.sleep(0.01)


def sse(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def chat(body, number, tool, sent, received):
    head = {"id": f"chatcmpl-{number}", "created": 1, "model": body.get("model")}
    usage = {"prompt_tokens": sent, "completion_tokens": received, "total_tokens": sent + received}
    message, deltas, end = {"content": "".join(WORDS)}, [{"content": word} for word in WORDS], "stop"
    if tool is not None:
        call = {
            "id": f"call_{number}",
            "type": "function",
            "function": {"name": "verify", "arguments": json.dumps(tool)},
        }
        message, deltas, end = (
            {"content": None, "tool_calls": [call]},
            [{"tool_calls": [call | {"index": 0}]}],
            "tool_calls",
        )
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": end}
    chunk = head | {"object": "chat.completion.chunk"}
    events = [chunk | {"choices": [{"index": 0, "delta": {"role": "assistant", **delta}}]} for delta in deltas]
    events.append(chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": end}]})
    if (body.get("stream_options") or {}).get("include_usage"):
        events.append(chunk | {"choices": [], "usage": usage})
    return head | {"object": "chat.completion", "choices": [choice], "usage": usage}, [*events, "[DONE]"]


def responses(body, number, tool, sent, received):
    text = {"type": "output_text", "text": "".join(WORDS), "annotations": []}
    item = {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed", "content": [text]}
    if tool is not None:
        item = {"type": "function_call", "id": f"fc_{number}", "call_id": f"call_{number}", "name": "verify"}
        item["arguments"] = json.dumps(tool)
    begun = {"id": f"resp_{number}", "object": "response", "model": body.get("model"), "output": [], "usage": None}
    usage = {"input_tokens": sent, "output_tokens": received, "total_tokens": sent + received}
    reply = begun | {"status": "completed", "output": [item], "usage": usage}
    deltas = [{"type": "response.output_text.delta", "delta": word} for word in WORDS]
    return reply, [
        {"type": "response.created", "response": begun},
        *deltas,
        {"type": "response.completed", "response": reply},
    ]


def embeddings(body, number, tool, sent, received):
    data = [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}]
    usage = {"prompt_tokens": sent, "total_tokens": sent}
    return {"object": "list", "model": body.get("model"), "data": data, "usage": usage}, []


def messages(body, number, tool, sent, received):
    block, empty, end = {"type": "text", "text": "".join(WORDS)}, {"text": ""}, "end_turn"
    deltas = [{"type": "text_delta", "text": word} for word in WORDS]
    if tool is not None:
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": "verify", "input": tool}
        empty, end, deltas = {"input": {}}, "tool_use", [{"type": "input_json_delta", "partial_json": json.dumps(tool)}]
    head = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": body.get("model")}
    events = [
        {
            "type": "message_start",
            "message": head | {"content": [], "usage": {"input_tokens": sent, "output_tokens": 1}},
        },
        {"type": "content_block_start", "index": 0, "content_block": block | empty},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": end}, "usage": {"output_tokens": received}},
        {"type": "message_stop"},
    ]
    usage = {"input_tokens": sent, "output_tokens": received}
    return head | {"content": [block], "stop_reason": end, "usage": usage}, events


def gemini(body, number, tool, sent, received):
    def chunk(parts, output, **end):
        usage = {"promptTokenCount": sent, "candidatesTokenCount": output, "totalTokenCount": sent + output}
        candidate = {"content": {"role": "model", "parts": parts}, **end}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": body["model"]}

    parts = [{"text": word} for word in WORDS] if tool is None else [{"functionCall": {"name": "verify", "args": tool}}]
    events = [*(chunk([part], 1) for part in parts[:-1]), chunk(parts[-1:], received, finishReason="STOP")]
    return chunk(parts, received, finishReason="STOP"), events


SHAPES = {"completions": chat, "responses": responses, "embeddings": embeddings, "messages": messages}
SHAPES |= {"generateContent": gemini, "streamGenerateContent": gemini}

if __name__ == "__main__":
    served = Provider(float(sys.argv[1]) if sys.argv[1:] else 0, keep=False)
    served.pause = float(sys.argv[2]) if sys.argv[2:] else 0
    print(served.url, flush=True)
    sys.stdin.read()  # It ends with whoever started it.
