"""Plain TCP uploads, made by other processes to a server that drops them. For use inside `private`."""

import socket
import struct
import subprocess
import sys
from contextlib import suppress
from threading import Thread

from tests.support.host import eventually

HOST, ADDRESS, PORT = "provider.test", "127.0.0.2", 443

# Each line of its input is an address, a port, a number of bytes, how many connections, and what then
# becomes of each: it is kept, or closed after so many seconds.
SENDER = """
import socket, struct, sys, time

kept = {}
for line in sys.stdin:
    address, port, size, count, then = line.split()
    if count == "0":
        kept.pop((address, port)).close()
    for _ in range(int(count)):
        connection = kept.pop((address, port), None) or socket.create_connection((address, int(port)))
        connection.sendall(struct.pack("I", int(size) - 4) + bytes(int(size) - 4))
        connection.recv(1)
        if then == "keep":
            kept[address, port] = connection
        else:
            time.sleep(float(then))
            connection.close()
    print(flush=True)
"""


def sink(port=PORT, address="::"):
    """Answers each upload with a byte, by default on every address of both families. Gives its connections."""
    accepted = []
    server = socket.create_server((address, port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1000)

    def drain(connection):
        with suppress(OSError), connection, connection.makefile("rb") as stream:
            while size := stream.read(4):
                stream.read(int.from_bytes(size, sys.byteorder))
                connection.send(b".")

    def accept():
        while True:
            accepted.append(server.accept()[0])
            Thread(target=drain, args=accepted[-1:], daemon=True).start()

    Thread(target=accept, daemon=True).start()
    return accepted


def reset(connection):
    """Ends one of the sink's connections with a RST, as a load balancer ends an idle one."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.shutdown(socket.SHUT_RD)
    eventually(lambda: connection.fileno() < 0)


class Sender:
    def __init__(self, folder, name="agent.py"):
        (folder / name).write_text(SENDER)
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([sys.executable, "-S", folder / name], stdin=pipe, stdout=pipe, text=True)

    def send(self, size, address=ADDRESS, port=PORT, *, connections=1, keep=True, lasting=0):
        """Returns once it has all arrived."""
        print(address, port, size, connections, "keep" if keep else lasting, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline()

    def hang_up(self):
        self.send(0, connections=0)
