"""How many bytes each TCP connection of this network namespace has sent, from Linux's sock_diag(7).

It takes no privilege, and shows no packet's content. The layouts are those of linux/inet_diag.h and linux/tcp.h.
"""

import ctypes
import errno
import socket
import struct
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

MOST_ENDPOINTS = 256  # The kernel limits the size of a filter.

_AF_NETLINK, _NETLINK_SOCK_DIAG = 16, 4
_GET_SOCKETS = 18  # TCPDIAG_GETSOCK walks the kernel's table once for both families, and its successor once for each.
_DUMP = 0x301
_ERROR, _DONE = 2, 3
_CLOSE_GROUPS = 0b101  # SKNLGRP_INET_TCP_DESTROY and SKNLGRP_INET6_TCP_DESTROY.
_CONNECTED = 0xFFF & ~(1 << 6) & ~(1 << 10)  # Every state but TIME_WAIT and LISTEN, which have no counters.
_BYTECODE, _TCP_INFO = 1, 2
_JUMP, _PEER_IS, _ANY_PORT = 1, 8, -1  # In the bytecode.
_FAMILIES = {0: socket.AF_UNSPEC, 4: socket.AF_INET, 16: socket.AF_INET6}  # By the length of an address.
_SO_ATTACH_FILTER, _SO_COOKIE = 26, 57
_BACKLOG = 4 * 2**20  # Bytes of close events. The kernel grants no more than net.core.rmem_max.
_MAPPED = bytes(10) + b"\xff\xff"  # How an IPv6 socket shows an IPv4 address.

# Where things are in a message, from the start of its netlink header.
_FAMILY, _PORT, _ADDRESS, _COOKIE, _UID, _ATTRIBUTES = 16, 22, 40, 60, 80, 88
_LAST_SENT, _BYTES_ACKED = 44, 120  # In a tcp_info.


class Endpoint(NamedTuple):
    address: bytes  # 4 or 16 bytes. With none, it stands for every address.
    port: int


class Connection(NamedTuple):
    cookie: int  # No other socket has it until the next boot.
    peer: Endpoint
    sent: int  # Bytes that the peer has acknowledged, so one that was sent twice counts once.
    idle: float  # Seconds since it last sent any.
    uid: int
    inode: int  # 0 once its process has closed it. Then `uid` means nothing either.


class Sample(NamedTuple):
    open: list[Connection]
    closed: list[Connection]  # Since the last sample, with their final counts. One may be in both lists.
    overflowed: bool  # The kernel has dropped some of `closed`.


class SocketMeter:
    """Raises OSError where the kernel does not offer this. The kernel does the filtering, so other traffic is cheap."""

    def __init__(self, endpoints: Collection[Endpoint]) -> None:
        self._closes = _netlink()
        self._closes.setblocking(False)
        self._closes.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BACKLOG)
        self.watch(endpoints)
        self._closes.bind((0, _CLOSE_GROUPS))

    def watch(self, endpoints: Collection[Endpoint]) -> None:
        """Look at the connections to these from now on."""
        self._endpoints = frozenset(endpoints)
        self._request = _dump_request(endpoints)
        program = _close_filter(endpoints)
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
        pointer = struct.pack("HP", len(program), ctypes.addressof(code))
        self._closes.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, pointer)

    def sample(self) -> Sample:
        still_open, closed, overflowed = list(self._dump()), list[Connection](), False
        while True:
            try:
                closed += (each for _, message in _messages(self._closes.recv(2**16)) for each in self._parse(message))
            except BlockingIOError:
                return Sample(still_open, closed, overflowed)
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                overflowed = True

    def close(self) -> None:
        self._closes.close()

    def _dump(self) -> Iterator[Connection]:
        with _netlink() as kernel:
            kernel.send(self._request)
            while True:
                for kind, message in _messages(kernel.recv(2**16)):
                    if kind in (_ERROR, _DONE):
                        if code := -struct.unpack_from("i", message, 16)[0]:
                            raise OSError(code, f"the kernel refused to list sockets ({errno.errorcode.get(code)})")
                        return
                    yield from self._parse(message)

    def _parse(self, message: bytes) -> Iterator[Connection]:
        """The connection, if it is to one of the endpoints."""
        size = 4 if message[_FAMILY] == socket.AF_INET else 16
        (port,) = struct.unpack_from(">H", message, _PORT)
        peer = Endpoint(message[_ADDRESS : _ADDRESS + size].removeprefix(_MAPPED), port)
        if peer not in self._endpoints and Endpoint(b"", port) not in self._endpoints:
            return
        at = _ATTRIBUTES
        while at < len(message):
            length, kind = struct.unpack_from("HH", message, at)
            if kind == _TCP_INFO:
                low, high = struct.unpack_from("II", message, _COOKIE)
                (sent,) = struct.unpack_from("Q", message, at + 4 + _BYTES_ACKED)
                (idle,) = struct.unpack_from("I", message, at + 4 + _LAST_SENT)
                yield Connection(high << 32 | low, peer, sent, idle / 1000, *struct.unpack_from("II", message, _UID))
            at += _aligned(length)


def cookie_of(own: socket.socket) -> int:
    return int(struct.unpack("Q", own.getsockopt(socket.SOL_SOCKET, _SO_COOKIE, 8))[0])


def resolve(name: str, port: int) -> list[Endpoint]:
    """None, if the name does not resolve."""
    try:
        answers = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    packed = (socket.inet_pton(family, str(address[0]).partition("%")[0]) for family, *_, address in answers)
    return [Endpoint(address.removeprefix(_MAPPED), port) for address in packed]


def _netlink() -> socket.socket:
    return socket.socket(_AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG)


def _aligned(length: int) -> int:
    return (length + 3) & ~3


def _messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        length, kind = struct.unpack_from("IH", data, at)
        yield kind, data[at : at + length]
        at += _aligned(length)


def _dump_request(endpoints: Collection[Endpoint]) -> bytes:
    """Its filter passes a socket by jumping exactly to the end of the program, and rejects it by jumping past that."""
    code = struct.pack("BBH", _JUMP, 4, 8)  # Built from the end, where a socket that fitted nothing is rejected.
    for size in _FAMILIES:
        code = _search(sorted(each for each in endpoints if len(each.address) == size), len(code)) + code
    ports = {port for _, port in endpoints}
    only_port = ports.pop() if len(ports) == 1 else 0  # The kernel tests this first, and more cheaply.
    wanted = 1 << (_TCP_INFO - 1)
    body = struct.pack("BBBB2x2s44xII", socket.AF_UNSPEC, 0, 0, wanted, only_port.to_bytes(2), _CONNECTED, 0)
    body += struct.pack("HH", 4 + len(code), _BYTECODE) + code
    return struct.pack("IHHII", 16 + len(body), _GET_SOCKETS, _DUMP, 0, 0) + body


def _search(endpoints: list[Endpoint], following: int) -> bytes:
    """Bytecode that passes these, which are sorted and of one family. `following` more bytes of it come after.

    The kernel runs it for every socket, so it is a binary search: a half is skipped unless its common prefix fits.
    """
    if not endpoints:
        return b""
    (address, port), last, half = endpoints[0], endpoints[-1].address, len(endpoints) // 2
    if half:
        second = _search(endpoints[half:], following)
        then, port = _search(endpoints[:half], len(second) + following) + second, _ANY_PORT
    else:
        then = struct.pack("BBH", _JUMP, 4, 4 + following)
    bits = 8 * len(address) - (int.from_bytes(address) ^ int.from_bytes(last)).bit_length()
    condition = struct.pack("BBi", _FAMILIES[len(address)], bits, port) + address
    return struct.pack("BBH", _PEER_IS, 4 + len(condition), 4 + len(condition) + len(then)) + condition + then


def _close_filter(endpoints: Collection[Endpoint]) -> list[tuple[int, int, int, int]]:
    """Classic BPF: each step is an operation, the steps to skip if true and if false, and a value.

    To stay small it compares one number: the last four bytes of the address, mixed with the port. `_parse` is exact.
    """
    load8, load16, load32, if_equal, skip, save, mix, keep = 0x30, 0x28, 0x20, 0x15, 0x05, 0x07, 0xAC, 0x06

    def keep_if(values: Iterable[int]) -> list[tuple[int, int, int, int]]:
        return [step for value in values for step in ((if_equal, 0, 1, value), (keep, 0, 0, 2**16))]

    return [
        (load16, 0, 0, _PORT),
        *keep_if(port for address, port in endpoints if not address),
        (save, 0, 0, 0),
        (load8, 0, 0, _FAMILY),
        (if_equal, 0, 2, int(socket.AF_INET)),
        (load32, 0, 0, _ADDRESS),
        (skip, 0, 0, 1),
        (load32, 0, 0, _ADDRESS + 12),
        (mix, 0, 0, 0),
        *keep_if(int.from_bytes(address[-4:]) ^ port for address, port in endpoints if address),
        (keep, 0, 0, 0),
    ]
