"""A gateway's thread does the engine's work only while the loop is idle."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from spend_watchdog.daemon.runtime import LiveRuntime
from tests.support.host import eventually


def test_the_loop_and_a_gateway_never_work_at_once():
    runtime, order, woken = LiveRuntime(), [], Event()

    def work():
        runtime.post(lambda: (order.append("loop"), woken.set()))
        woken.wait(0.1)
        order.append("gateway")
        return True

    with ThreadPoolExecutor() as pool:
        assert not pool.submit(runtime.while_idle, work).result()
        pool.submit(eventually, lambda: runtime.while_idle(work))
        runtime.turn(30)
    assert order == ["gateway", "loop"]


def test_a_bug_on_the_gateways_thread_ends_the_loop_and_does_not_leave_calls_hanging():
    runtime, tried = LiveRuntime(), []

    def work():
        tried.append(True)
        raise KeyError("bug")

    with ThreadPoolExecutor() as pool, pytest.raises(KeyError):
        pool.submit(eventually, lambda: runtime.while_idle(work) or tried)
        runtime.turn(30)
