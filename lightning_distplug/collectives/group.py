"""Facts about a process group. "No group" is handled here: it counts as one rank."""

import enum
import weakref
from collections import deque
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
    """Return the device that `group` moves data on; `prefer` decides if it has a backend for CPU and one for CUDA."""
    return device_among(membership(group).backends, prefer is not None and prefer.type == "cuda")


def device_among(backends: str, prefer_gpu: bool) -> torch.device:
    if "cuda:nccl" in backends and (prefer_gpu or "cpu:" not in backends):
        return torch.device("cuda", torch.cuda.current_device())
    return CPU


class Membership(NamedTuple):
    ranks: list[int]  # global
    own_rank: int
    backends: str
    longest_messages: deque[int]  # of the last two swaps among all members, so the same on each


_MEMBERSHIPS: "weakref.WeakKeyDictionary[dist.ProcessGroup, Membership]" = weakref.WeakKeyDictionary()


def membership(group: Group = None) -> Membership:
    """Return what is known about `group`. Asking torch each time would slow small collectives."""
    if (world := dist.group.WORLD) is None or group is ALONE:
        return Membership([0], 0, "", deque())
    key = world if group is None else group
    if not isinstance(key, dist.ProcessGroup):
        raise ValueError(f"Rank {rank()} is not in `group`. Make the call on the group's members only.")
    if (known := _MEMBERSHIPS.get(key)) is None:
        ranks, backends = dist.get_process_group_ranks(key), dist.get_backend_config(key)
        known = _MEMBERSHIPS[key] = Membership(ranks, rank(), backends, deque([0], maxlen=2))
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
