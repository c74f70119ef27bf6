"""What torch keeps private about a process group. It needs torch alone, as the collectives that use it do."""

from datetime import timedelta

import torch
import torch.distributed as dist


def timeout_of(group: dist.ProcessGroup, device_type: str) -> timedelta:
    """Return how long a collective on `device_type` may take. Backends from outside torch need not say."""
    options = getattr(group._get_backend(torch.device(device_type)), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """`get_group_store` does the same, but torch 2.6 lacks it."""
    return dist.distributed_c10d._get_process_group_store(group)
