"""Facts about a process group. "No group" is handled here: it counts as one rank."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

Group = dist.ProcessGroup | None


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size(group: Group = None) -> int:
    return dist.get_world_size(group) if is_distributed() else 1


def rank(group: Group = None) -> int:
    return dist.get_rank(group) if is_distributed() else 0


def global_ranks(group: Group = None) -> list[int]:
    """Return the global rank of each member of `group`, in the group's order."""
    if group is None or not is_distributed() or group is dist.group.WORLD:
        return list(range(world_size()))
    if rank(group) < 0:
        raise ValueError(f"Rank {rank()} is not in `group`. Make the call on the group's members only.")
    return dist.get_process_group_ranks(group)


def get_dist_device() -> torch.device | None:
    """Return the device that the default group's collectives need, or `None` if there is no group."""
    return backend_device() if is_distributed() else None


def backend_device(group: Group = None, prefer: torch.device | None = None) -> torch.device:
    """Return the device that `group` moves data on; `prefer` decides if it has a backend for CPU and one for CUDA."""
    config = str(dist.get_backend_config(group))
    if "cuda:nccl" in config and ("cpu:" not in config or (prefer is not None and prefer.type == "cuda")):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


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
