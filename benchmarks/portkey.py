"""Starts Portkey's gateway, from a folder in which `npm install @portkey-ai/gateway` has been run."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.host import eventually, free_port

# It has no setting for its address, and would listen on every interface.
_ON_LOOPBACK = """data:text/javascript,import {Server} from "node:net"; const listen = Server.prototype.listen;
Server.prototype.listen = function (port) { return listen.call(this, port, "127.0.0.1") }"""


@contextmanager
def portkey(folder, upstream):
    """Gives its base URL, its process, and the headers by which a client sends it on to `upstream`."""
    port, script = free_port(), Path(folder, "node_modules/@portkey-ai/gateway/build/start-server.js").absolute()
    command = [shutil.which("node"), "--import", _ON_LOOPBACK, script, f"--port={port}", "--headless"]
    headers = {"x-portkey-provider": "openai", "x-portkey-custom-host": f"{upstream}/v1"}
    with tempfile.TemporaryDirectory() as home:
        env = {"PATH": os.defpath, "HOME": home, "NODE_ENV": "production", "AWS_EC2_METADATA_DISABLED": "true"}
        with subprocess.Popen(command, env=env, cwd=home, stdout=subprocess.DEVNULL) as peer:
            try:
                eventually(lambda: peer.poll() is not None or psutil.Process(peer.pid).net_connections())
                if peer.poll() is not None:
                    raise SystemExit("Portkey did not start")
                yield f"http://127.0.0.1:{port}/v1", peer, headers
            finally:
                peer.kill()
