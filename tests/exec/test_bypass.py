"""`exec` fails closed: a request that goes round the meter ends the run. In private namespaces, with made-up names."""

import socket
import struct
import subprocess
import sys

import pytest

from tests.support.host import PROGRAM, eventually
from tests.support.private import private, set_names
from tests.support.uploads import ADDRESS, PORT, Sender, sink

pytestmark = pytest.mark.slow

HOST = "api.openai.com"
PRELUDE = f"""
import os, signal, socket, struct, subprocess, sys, time

def send(size, host="{HOST}", port=443):
    connection = socket.create_connection((host, port))
    connection.sendall(struct.pack("I", size) + bytes(size))
    connection.recv(1)
    return connection
"""


def start(host, flags, code, env=None, names=HOST, **options):
    """The agent runs as a shell's child, as a tool that an agent calls does."""
    set_names({ADDRESS: names})
    (host.folder / "helper.py").write_text(PRELUDE + code)
    command = ["sh", "-c", f"{sys.executable} -S helper.py; exit $?"]
    options |= dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return host.spawn([*PROGRAM, "exec", *flags.split(), "--", *command], env, cwd=host.folder, text=True, **options)


@private
def test_a_request_straight_to_a_provider_ends_the_run_without_the_usual_grace_and_names_the_process(host):
    sink()
    code = "signal.signal(signal.SIGTERM, signal.SIG_IGN); kept = send(20_000); print(os.getpid(), flush=True); input()"
    run = start(host, "--spend 5 --grace 1h", code)

    assert run.wait(60) == 3
    assert f"helper.py[{int(run.stdout.read())}] sent a request straight to {HOST}" in run.stderr.read()
    assert not host.alive("helper.py")


@private
def test_a_loop_of_brief_requests_to_a_host_that_the_user_names_is_caught(host):
    sink(8080)
    code = "while True: (kept := send(20_000, '127.0.0.1', 8080), time.sleep(0.01), kept.close(), time.sleep(0.1))"
    run = start(host, "--calls 5 --host localhost:8080", code)

    assert run.wait(60) == 3
    assert "] sent a request straight to localhost:8080" in run.stderr.read()


@private
def test_where_the_command_is_meant_to_connect_straight_it_is_a_warning(host):
    """The server behind a base URL may serve tools too, and a site in NO_PROXY may have a provider's address."""
    sink(), sink(8080)
    env = {"OPENAI_BASE_URL": "http://localhost:8080/v1", "NO_PROXY": ".other.test,10.0.0.0/8,git.test"}
    code = "kept = send(20_000, 'localhost', 8080); input(); kept = send(20_000, 'git.test'); input()"
    run = start(host, "--spend 5", code, env, names=f"{HOST} git.test")

    assert "] sent a request straight to localhost:8080, where it is not metered\n" in run.stderr.readline()
    print(file=run.stdin, flush=True)
    assert f"] sent a request straight to {HOST} or git.test, where it is not metered\n" in run.stderr.readline()
    run.communicate("\n")
    assert run.returncode == 0


@pytest.mark.parametrize("flags", ["--spend 5 --allow-unmetered", "--spend 5 --no-intercept", "--time 1h"])
@private
def test_where_it_is_allowed_it_is_a_warning(host, flags):
    sink()
    run = start(host, flags, "kept = send(20_000); input()")

    assert f"] sent a request straight to {HOST}" in run.stderr.readline()
    run.communicate("\n")
    assert run.returncode == 0


@private
def test_small_talk_other_addresses_other_processes_and_an_inherited_connection_end_nothing(host):
    accepted = sink()
    leaked = socket.create_connection((ADDRESS, PORT))
    leaked.sendall(struct.pack("I", 20_000) + bytes(20_000))
    code = "kept = send(15_000), send(15_000), send(10**6, '127.0.0.3'); input(); time.sleep(0.6)"
    run = start(host, "--spend 5", code, pass_fds=[leaked.fileno()])
    eventually(lambda: len(accepted) == 4)
    Sender(host.folder).send(10**6)

    _, errors = run.communicate("\n")
    assert (run.returncode, "straight to" in errors) == (0, False)
