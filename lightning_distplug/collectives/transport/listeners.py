"""Where a rank can be reached while the sockets connect. Each way raises `OSError` if it is closed to this rank."""

import os
import socket
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR
_INTERFACE_REQUEST = struct.Struct("16s4x4s16x")  # its argument: a name, and room for the address


@contextmanager
def on_this_machine() -> Iterator[socket.socket]:
    # Only this user can enter the folder, and it is gone before any data moves.
    with tempfile.TemporaryDirectory(prefix="distplug-") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(os.path.join(folder, "rank"))
        listener.listen()
        yield listener


def on_gloos_network() -> socket.socket:
    """Listen where gloo does, so that data takes no route that the user has not chosen."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "")
    if "GLOO_DEVICE_TRANSPORT" in os.environ or "," in interface:
        raise OSError("Only gloo has the chosen transport, which may encrypt, or can use several interfaces.")
    host = _address_of(interface) if interface else socket.gethostname()
    # As text, a name that is no valid domain name would raise a `UnicodeError`.
    family, *_, address = socket.getaddrinfo(os.fsencode(host), 0, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family)


def _address_of(interface: str) -> str:
    import fcntl  # Windows has none

    with socket.socket() as any_socket:
        reply = fcntl.ioctl(any_socket, _GET_INTERFACE_ADDRESS, _INTERFACE_REQUEST.pack(os.fsencode(interface), b""))
    return socket.inet_ntoa(_INTERFACE_REQUEST.unpack(reply)[1])
