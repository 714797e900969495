"""The least that a proxy in Python can do and still store a reservation: the yardstick for the gateway.

    python -m benchmarks.bare_relay UPSTREAM

It commits a row before each call and notes the reply's tokens in it afterwards. It does not parse the request,
and knows no prices, rules or streams. It prints its URL, and ends when its standard input does.
"""

import asyncio
import json
import socket
import sqlite3
import sys
import tempfile
from pathlib import Path

import aiohttp
from aiohttp import web


async def serve(upstream, db):
    async def relay(request):
        body = await request.content.read()
        row = db.execute("INSERT INTO calls VALUES (?)", (len(body) // 4,)).lastrowid
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type")}
        async with session.post(upstream + request.path, data=body, headers=headers) as reply:
            content = await reply.read()
        db.execute("UPDATE calls SET tokens = ? WHERE rowid = ?", (json.loads(content)["usage"]["total_tokens"], row))
        return web.Response(status=reply.status, body=content, content_type=reply.content_type)

    listener = socket.create_server(("127.0.0.1", 0))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.get_running_loop().create_server(web.Server(relay, access_log=None), sock=listener)
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        await asyncio.to_thread(sys.stdin.read)


def main():
    with tempfile.TemporaryDirectory() as folder:
        db = sqlite3.connect(Path(folder, "calls.db"), isolation_level=None)
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; CREATE TABLE calls (tokens INTEGER)")
        asyncio.run(serve(sys.argv[1], db))


if __name__ == "__main__":
    main()
