"""Facts about a process group. "No group" is handled here: it counts as one rank."""

import enum
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist


class Alone(enum.Enum):
    """A group of this process only, even inside a larger job."""

    ALONE = "alone"


ALONE = Alone.ALONE
Group = dist.ProcessGroup | Alone | None
CPU = torch.device("cpu")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size(group: Group = None) -> int:
    return dist.get_world_size(group) if group is not ALONE and is_distributed() else 1


def rank(group: Group = None) -> int:
    return dist.get_rank(group) if group is not ALONE and is_distributed() else 0


def get_dist_device() -> torch.device | None:
    """Return the device that the default group's collectives need, or `None` if there is no group."""
    return backend_device() if is_distributed() else None


def backend_device(group: Group = None, prefer: torch.device | None = None) -> torch.device:
    """Return the device that `group` moves data on; `prefer` decides if it has a backend for the CPU as well."""
    members = membership(group)
    served = prefer if prefer is not None and prefer.type in members.device_backends else None
    if not members.device_backends or (members.cpu_backend is not None and served is None):
        return CPU
    return accelerator_of(group, served)


def accelerator_of(group: Group, own: torch.device | None) -> torch.device:
    """Return the device that `group` is bound to, else the `own` one of our data, else the current one."""
    bound = getattr(dist.group.WORLD if group is None else group, "bound_device_id", None)
    if (device := bound or own) is not None and device.index is not None:
        return device
    kind = device.type if device is not None else next(iter(membership(group).device_backends))
    return torch.device(kind, torch.get_device_module(kind).current_device())


class Membership(NamedTuple):
    ranks: list[int]  # global
    own_rank: int
    places: dict[int, int]  # each global rank's number in the group
    cpu_backend: str | None
    device_backends: dict[str, str]  # by device type, where that has a backend other than the host's


_MEMBERSHIPS: "weakref.WeakKeyDictionary[dist.ProcessGroup, Membership]" = weakref.WeakKeyDictionary()


def membership(group: Group = None) -> Membership:
    """Return what is known about `group`. Asking torch each time would slow small collectives."""
    if (world := dist.group.WORLD) is None or group is ALONE:
        return Membership([0], 0, {0: 0}, None, {})
    key = world if group is None else group
    if not isinstance(key, dist.ProcessGroup):
        raise ValueError(f"Rank {rank()} is not in `group`. Make the call on the group's members only.")
    if (known := _MEMBERSHIPS.get(key)) is None:
        ranks = dist.get_process_group_ranks(key)
        backends = dict(pair.split(":") for pair in dist.get_backend_config(key).split(","))
        # Gloo takes CUDA tensors too, but copies them through the host and lacks the uneven collectives.
        devices = {kind: name for kind, name in backends.items() if name != backends.get("cpu")}
        places = {each: place for place, each in enumerate(ranks)}
        known = _MEMBERSHIPS[key] = Membership(ranks, rank(), places, backends.get("cpu"), devices)
    return known


def name_ranks(ranks: Iterable[int]) -> str:
    """Spell ranks for a message.

    >>> name_ranks([3]), name_ranks([0, 1, 2, 5])
    ('rank 3', 'ranks 0-2, 5')
    """
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for each in ordered:
        if runs and runs[-1][1] == each - 1:
            runs[-1][1] = each
        else:
            runs.append([each, each])
    spelt = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank {spelt}" if len(ordered) == 1 else f"ranks {spelt}"
