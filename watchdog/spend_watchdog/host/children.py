"""Runs a blocking SDK call in a short-lived child process.

No timeout of those SDKs ends a call to a peer that drips bytes, and a thread cannot be killed. A child
can, and it takes the SDK's memory with it.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, ParamSpec, TypeVar

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.units import duration

P = ParamSpec("P")
T = TypeVar("T")

# Children that work for the watchdog, which no process target may touch.
helpers: set[int] = set()


def call(deadline: float, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Arguments and result travel as JSON on pipes, so no secret shows in a command line."""
    order = json.dumps([f"{function.__module__}:{function.__name__}", args, kwargs]).encode()
    # -P keeps the working folder, which the agent may own, off the import path.
    command = [sys.executable, "-P", "-m", __name__]
    pipe = subprocess.PIPE
    try:
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        raise Failure(f"cannot start a helper process: {error.strerror}") from None
    with child:
        helpers.add(child.pid)
        try:
            output, _ = child.communicate(order, timeout=deadline)
        except subprocess.TimeoutExpired:
            child.kill()
            raise Failure(f"timed out: no full answer within {duration(deadline)}") from None
        finally:
            helpers.discard(child.pid)
    if child.returncode:
        raise Failure(f"its helper process ended with status {child.returncode}")
    answer = json.loads(output)
    if "failure" in answer:
        raise Failure(answer["failure"], permanent=answer["permanent"], retry_after=answer["retry_after"])
    result: T = answer["result"]
    return result


def _serve() -> None:
    signal.alarm(120)  # Its parent may be killed, and it must not hang on alone.
    answers, sys.stdout = sys.stdout, sys.stderr  # Whatever a library prints is not the answer.
    name, args, kwargs = json.load(sys.stdin)
    answer: dict[str, Any]
    try:
        answer = {"result": resolve_name(name)(*args, **kwargs)}
    except Exception as error:
        failure = error if isinstance(error, Failure) else Failure(f"{type(error).__name__}: {error}")
        answer = {"failure": str(failure), "permanent": failure.permanent, "retry_after": failure.retry_after}
    json.dump(answer, answers)


if __name__ == "__main__":
    _serve()
