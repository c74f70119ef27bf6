"""What torch keeps private about a process group. It needs torch alone, as the collectives that use it do."""

from collections import Counter
from datetime import timedelta

import torch
import torch.distributed as dist

# By group name, the sends and receives of device tensors that `transfers.counting_transfers` has seen.
DEVICE_TRANSFERS: Counter[str] = Counter()


def timeout_of(group: dist.ProcessGroup, device_type: str) -> timedelta:
    """Return how long a collective on `device_type` may take. Backends from outside torch need not say."""
    options = getattr(group._get_backend(torch.device(device_type)), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """`get_group_store` does the same, but torch 2.6 lacks it."""
    return dist.distributed_c10d._get_process_group_store(group)


def collective_count(groups: list[dist.ProcessGroup] | None = None) -> int:
    """Return a number that rises with each collective, send and receive, in `groups` or any that torch knows."""
    count = 0
    for group in groups or list(dist.distributed_c10d._world.pg_map):
        count += DEVICE_TRANSFERS.get(group.group_name, 0)
        for device in group._device_types:
            count += backends_count(group, device)
    return count


def backends_count(group: dist.ProcessGroup, device: torch.device) -> int:
    """Return how many collectives the group's backend for `device` has started so far."""
    try:
        return group._get_backend(device)._get_sequence_number_for_group()  # type: ignore[attr-defined]
    except RuntimeError:  # a backend from outside torch need not count
        return 0


def abort_groups() -> None:
    """End all of this process's groups at once, where `destroy_process_group` would wait for the other ranks."""
    dist.distributed_c10d._abort_process_group()
