"""Child processes that work for the watchdog: `systemctl`, the owner's commands, and calls to SDKs."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pkgutil import resolve_name
from typing import Any, ParamSpec, TypeVar

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.units import duration

P = ParamSpec("P")
T = TypeVar("T")

# Their pids. No process target may touch them, although their command lines may name the agent.
helpers: set[int] = set()


@contextmanager
def running(name: str, line: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """A child for the length of the block. If it has not ended by then, it is killed with its own children."""
    try:
        child = subprocess.Popen(line, start_new_session=True, **{"stdin": subprocess.DEVNULL, **options})
    except OSError as error:
        raise Failure(f"cannot run {name}: {error.strerror}") from None
    with child:
        helpers.add(child.pid)
        try:
            yield child
        except subprocess.TimeoutExpired as late:
            raise Failure(f"timed out: no full answer within {duration(late.timeout)}") from None
        finally:
            helpers.discard(child.pid)
            if child.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)


def call(deadline: float, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a blocking SDK in a child, which can be killed when a peer drips bytes and takes the SDK's memory with it.

    Arguments and result travel as JSON on pipes, so no secret shows in a command line.
    """
    order = json.dumps([f"{function.__module__}:{function.__name__}", args, kwargs]).encode()
    # -P keeps the working folder, which the agent may own, off the import path.
    line, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    with running("its helper process", line, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as child:
        output, _ = child.communicate(order, timeout=deadline)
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
