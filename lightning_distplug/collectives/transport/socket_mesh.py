"""Connect each pair of ranks by a socket, or agree that it cannot be done."""

import pickle
import secrets
import socket
import struct
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress

from lightning_distplug.collectives.payload.tensor_bytes import Bytes
from lightning_distplug.collectives.transport.host_plane import HostPlane
from lightning_distplug.collectives.transport.listeners import on_gloos_network, on_this_machine
from lightning_distplug.collectives.transport.slots import Slots

Listen = Callable[[], AbstractContextManager[socket.socket]]

MOST_RANKS = 32  # each keeps a socket open to every other
WAYS: list[Listen] = [on_this_machine, on_gloos_network]  # the fastest first
CONNECT_SECONDS = 10.0

_SECRET_BYTES = 16
_GREETING = struct.Struct(f"!{_SECRET_BYTES}sq")  # the listener's secret, and the caller's place
_SLOT_BYTES = 1024  # enough for any address


def connect_sockets(plane: HostPlane, me: int, size: int) -> dict[int, socket.socket] | None:
    """Return a socket for each other place in the group, or `None` on all ranks. They agree over `plane`.

    Trying is the test of each way: no name or address tells whether two ranks share a folder or a network.
    """
    if size > MOST_RANKS:
        return None
    slots = Slots(size, _SLOT_BYTES)

    def from_all(message: bytes) -> list[Bytes]:
        slots.write([message] * size, len(message))
        plane.swap(slots)
        return slots.read(slots.labels()[0])

    for listen in WAYS:
        if (sockets := _connect(listen, from_all, me, size)) is not None:
            return sockets
    return None


def _connect(
    listen: Listen, from_all: Callable[[bytes], list[Bytes]], me: int, size: int
) -> dict[int, socket.socket] | None:
    sockets: dict[int, socket.socket] = {}
    secret = secrets.token_bytes(_SECRET_BYTES)  # anybody may reach a port, and ranks unpickle what they receive
    with ExitStack() as connecting, ExitStack() as unless_connected:
        invitation = connected = accepted = b""
        with suppress(OSError):
            listener = connecting.enter_context(listen())
            listener.settimeout(CONNECT_SECONDS)
            invitation = pickle.dumps((int(listener.family), listener.getsockname(), secret))
        if not all(invitations := from_all(invitation)):
            return None
        with suppress(OSError):
            for peer, (family, address, their_secret) in enumerate(map(pickle.loads, invitations[:me])):
                link = sockets[peer] = unless_connected.enter_context(socket.socket(family))
                link.settimeout(CONNECT_SECONDS)
                link.connect(address)
                link.sendall(_GREETING.pack(their_secret, me))
            connected = b"yes"
        if not all(from_all(connected)):
            return None
        with suppress(OSError):
            for _ in range(me + 1, size):
                link = unless_connected.enter_context(listener.accept()[0])
                sockets[_place_of_caller(link, secret)] = link
            accepted = b"yes"
        if not all(from_all(accepted)):
            return None
        unless_connected.pop_all()
    return sockets


def _place_of_caller(link: socket.socket, secret: bytes) -> int:
    link.settimeout(CONNECT_SECONDS)
    greeting = link.recv(_GREETING.size)
    if len(greeting) < _GREETING.size or not secrets.compare_digest(greeting[:_SECRET_BYTES], secret):
        raise ConnectionError("The caller is no rank of this group.")
    return _GREETING.unpack(greeting)[1]
