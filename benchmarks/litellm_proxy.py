"""Starts the LiteLLM proxy in front of a stand-in, from an environment of its own."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from tests.support.host import free_port

KEY = "sk-benchmark-only-0123456789abcdef0123456789"


@contextmanager
def litellm_proxy(venv, upstream, models=("gpt-4-turbo",), **sections):
    """Gives its base URL and its process. Clients send `KEY`. `sections` are added to its config."""
    port = free_port()
    target = {"api_base": f"{upstream}/v1", "api_key": "dummy"}
    listed = [{"model_name": model, "litellm_params": {"model": f"openai/{model}", **target}} for model in models]
    with tempfile.TemporaryDirectory() as home:
        config, log = Path(home, "config.yaml"), Path(home, "log")
        config.write_text(json.dumps({"model_list": listed, **sections}))
        env = {"PATH": os.defpath, "HOME": home, "LITELLM_MASTER_KEY": KEY, "LITELLM_LOG": "ERROR"}
        env["LITELLM_RUST"] = "1"  # For the routes that its Rust code will serve.
        env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
        env |= {"LITELLM_TELEMETRY": "False", "DO_NOT_TRACK": "1", "AWS_EC2_METADATA_DISABLED": "true"}
        command = [Path(venv, "bin", "litellm").absolute(), "--config", config, "--host", "127.0.0.1"]
        command += ["--port", str(port), "--telemetry", "False"]
        with (
            log.open("w") as output,
            subprocess.Popen(command, env=env, cwd=home, stdout=output, stderr=output) as peer,
        ):
            try:
                _wait_for(f"http://127.0.0.1:{port}/health/liveliness", peer, log)
                yield f"http://127.0.0.1:{port}/v1", peer
            finally:
                peer.kill()


def _wait_for(url, peer, log):
    give_up = time.monotonic() + 180
    while peer.poll() is None and time.monotonic() < give_up:
        try:
            return build_opener(ProxyHandler({})).open(url, timeout=5).close()
        except OSError:
            time.sleep(0.25)
    raise SystemExit(f"LiteLLM did not start:\n{log.read_text()[-2000:]}")
