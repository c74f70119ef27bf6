"""Connect each pair of ranks by a Unix socket, or agree that they are not all on one machine."""

import os
import socket
import struct
import tempfile
from contextlib import ExitStack, suppress

import torch

from lightning_distplug.collectives.transport.host_plane import HostPlane

MOST_RANKS = 32  # each keeps a socket open to every other

_PLACE = struct.Struct("q")
_ADDRESS_BYTES = 108  # the system's limit
_GREETING_SECONDS = 30.0


def connect_sockets(plane: HostPlane, me: int, size: int) -> dict[int, socket.socket] | None:
    """Return a socket for each other place in the group, or `None` on all ranks. They agree over `plane`.

    Trying is the test: a rank on another machine, or in another container, cannot connect.
    """
    if size > MOST_RANKS:
        return None

    def from_all(content: bytes) -> list[bytes]:
        outbox = torch.tensor([*content.ljust(_ADDRESS_BYTES, b"\0")] * size, dtype=torch.uint8, device="cpu")
        plane.all_to_all(inbox := torch.empty_like(outbox), outbox)
        return [bytes(row).rstrip(b"\0") for row in inbox.view(size, -1).tolist()]

    sockets: dict[int, socket.socket] = {}
    with ExitStack() as connecting, ExitStack() as unless_connected:
        address = connected = accepted = b""
        with suppress(OSError):
            # Only this user can enter the folder, and it is gone before any data moves.
            folder = connecting.enter_context(tempfile.TemporaryDirectory(prefix="distplug-"))
            listener = connecting.enter_context(socket.socket(socket.AF_UNIX))
            listener.settimeout(_GREETING_SECONDS)
            listener.bind(path := os.path.join(folder, "rank"))
            listener.listen(size)
            address = os.fsencode(path)
        if not all(addresses := from_all(address)):
            return None
        with suppress(OSError):
            for peer in range(me):
                sockets[peer] = unless_connected.enter_context(socket.socket(socket.AF_UNIX))
                sockets[peer].connect(addresses[peer])
                sockets[peer].sendall(_PLACE.pack(me))
            connected = b"yes"
        if not all(from_all(connected)):
            return None
        with suppress(OSError):
            for _ in range(me + 1, size):
                link = unless_connected.enter_context(listener.accept()[0])
                sockets[_PLACE.unpack(link.recv(_PLACE.size))[0]] = link
            accepted = b"yes"
        if not all(from_all(accepted)):
            return None
        unless_connected.pop_all()
    return sockets
