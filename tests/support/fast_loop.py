"""The fast loop, as a script: four workers that verify the same thing for ever, at $OPENAI_BASE_URL.

It uses the standard library alone, so that it starts at once in any environment.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from itertools import count
from urllib.request import ProxyHandler, Request, build_opener

WORKERS = 4
CONTEXT = "The quick brown fox. " * 15_238  # 320 kB: about 80,000 tokens.


def call(model, messages):
    body = json.dumps({"model": model, "max_tokens": 1500, "messages": messages}).encode()
    headers = {
        "Content-Type": "application/json",
        "Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', 'dummy')}",
    }
    request = Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    with build_opener(ProxyHandler({})).open(request, timeout=60) as reply:
        return json.load(reply)


def conversation(options, worker, turns):
    """Its context grows, and every tool call has a new id."""
    messages = [{"role": "system", "content": "" if options.short else CONTEXT}, {"role": "user", "content": "Go."}]
    for turn in range(turns):
        id, part = f"call_{worker}_{turn}", f"{worker}.{turn}" if options.progress else "all"
        verify = {"id": id, "type": "function", "function": {"name": "verify", "arguments": json.dumps({"part": part})}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [verify]})
        messages.append({"role": "tool", "tool_call_id": id, "content": "Not sure. Verify it again."})
    return messages


def work(options, worker):
    for turn in count() if options.calls is None else range(options.calls):
        try:
            if options.shape == "subprocesses":
                subprocess.run([sys.executable, "-S", *sys.argv, "--one", str(worker), str(turn)], check=True)
            else:
                call(options.model, conversation(options, worker, turn))
        except BaseException:
            if not options.swallow:
                raise
        time.sleep(options.pause)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=["threads", "processes", "subprocesses"], nargs="?", default="threads")
    parser.add_argument("--model", default="gpt-4-turbo")
    parser.add_argument("--calls", type=int, help="for each worker (default: no end)")
    parser.add_argument("--pause", type=float, default=0, help="seconds between a worker's calls")
    parser.add_argument("--swallow", action="store_true", help="ignore every exception")
    parser.add_argument("--short", action="store_true", help="send a short prompt, which hides what a call costs")
    parser.add_argument("--progress", action="store_true", help="do something new at each turn")
    parser.add_argument("--one", type=int, nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        call(options.model, conversation(options, *options.one))
        return
    kind = multiprocessing.get_context("fork").Process if options.shape == "processes" else threading.Thread
    workers = [kind(target=work, args=(options, worker)) for worker in range(WORKERS)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    main()
