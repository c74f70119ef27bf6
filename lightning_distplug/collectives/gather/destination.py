"""Read a `dst` argument: which rank gets a result, and on which device."""

import operator
from typing import Any, NamedTuple

import torch

from lightning_distplug.devices.remote import RemoteDevice

Dst = int | str | torch.device | RemoteDevice | None


class Destination(NamedTuple):
    rank: int | None  # global; `None` is every rank
    device: torch.device | None  # `None` leaves each tensor where it was


_EVERYWHERE = Destination(None, None)


def parse_destination(dst: Any) -> Destination:
    """Read a rank, a device or both.

    >>> parse_destination(" Rank: 1 / CPU ")
    Destination(rank=1, device=device(type='cpu'))
    """
    if dst is None:
        return _EVERYWHERE
    advice = 'Give a rank (0), a device ("cpu") or both ("rank:0/cpu").'
    remote = "".join(dst.split()).lower() if isinstance(dst, str) else dst
    try:
        if isinstance(remote, str) and remote.isdigit():
            return Destination(int(remote), None)
        if hasattr(remote, "__index__") and not isinstance(remote, bool) and operator.index(remote) >= 0:
            return Destination(operator.index(remote), None)
        if not isinstance(remote, RemoteDevice):
            remote = RemoteDevice(remote)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"dst={dst!r} is not a destination. {advice}") from error
    if remote.worker_name() is not None:
        raise ValueError(f"dst={dst!r} names no rank or device. {advice}")
    return Destination(remote.rank(), remote.device())
