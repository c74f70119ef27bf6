"""A device on another worker. Needs torch alone."""

import torch

_FORMS = "Write '<device>', '<worker>/<device>' or 'rank:<number>/<device>', as in 'rank:0/cuda:1'."


class RemoteDevice:
    """A device, and the rank or named worker that has it.

    It accepts and refuses what `torch.distributed.remote_device` does. So the device is the CPU when left out, and a
    lone word that torch does not know as a device, such as `"gpu"` or `"0"`, is a worker's name.

    >>> remote = RemoteDevice("rank:1/cuda:0")
    >>> remote.rank(), remote.worker_name(), remote.device()
    (1, None, device(type='cuda', index=0))
    >>> RemoteDevice("trainer0")
    trainer0/cpu

    Args:
        spec: `"<device>"`, `"<worker>/<device>"`, `"rank:<number>/<device>"` or a `torch.device`.
    """

    def __init__(self, spec: str | torch.device) -> None:
        if not isinstance(spec, str | torch.device):
            raise TypeError(f"RemoteDevice: {spec!r} is {type(spec).__name__}, not a string or torch.device. {_FORMS}")
        owner, self._device = (None, spec) if isinstance(spec, torch.device) else _split(spec)
        self._rank: int | None = None
        self._worker_name = owner
        if owner is not None and ":" in owner:
            label, _, number = owner.partition(":")
            if label != "rank" or not number.isdecimal():
                raise ValueError(f"RemoteDevice: {owner!r} in {spec!r} is no device, rank or worker's name. {_FORMS}")
            self._rank, self._worker_name = int(number), None

    def rank(self) -> int | None:
        """Return the rank, or `None` if none was given."""
        return self._rank

    def worker_name(self) -> str | None:
        """Return the worker's name, or `None` if none was given."""
        return self._worker_name

    def device(self) -> torch.device:
        """Return the device as that worker sees it."""
        return self._device

    def __repr__(self) -> str:
        owner = self._worker_name if self._rank is None else f"rank:{self._rank}"
        return str(self._device) if owner is None else f"{owner}/{self._device}"

    def __eq__(self, other: object) -> bool:
        return self._identity() == other._identity() if isinstance(other, RemoteDevice) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[int | None, str | None, torch.device]:
        return self._rank, self._worker_name, self._device


def _split(spec: str) -> tuple[str | None, torch.device]:
    owner, slash, device = spec.partition("/")
    if not owner:
        raise ValueError(f"RemoteDevice: {spec!r} does not start with a device, rank or worker's name. {_FORMS}")
    if "/" in device:
        raise ValueError(f"RemoteDevice: {spec!r} has more than one '/'. {_FORMS}")
    try:
        return (owner, torch.device(device)) if slash else (None, torch.device(spec))
    except (RuntimeError, UnicodeError) as error:
        if slash:
            raise RuntimeError(f"RemoteDevice: torch knows no device {device!r} in {spec!r}. {_FORMS}") from error
        return owner, torch.device("cpu")
