"""Connect a gloo group beside one whose backend serves devices only, or agree that it cannot be done."""

import time
import warnings
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

CONNECT_SECONDS = 30.0
_SECONDS_PER_RANK = 0.25  # gloo connects every pair


def connect_host_group(
    group: dist.ProcessGroup, store: dist.Store, timeout: timedelta
) -> "dist.ProcessGroupGloo | None":
    """Return a gloo group of the same ranks, or `None` on all of them. They talk through the group's store alone."""
    rank, size = group.rank(), group.size()
    # A store can outlive its group, and then still holds the last one's keys.
    generation = store.add(f"distplug/connections/{rank}", 1)
    store = dist.PrefixStore(f"distplug/host/{generation}", store)

    def connect(limit: timedelta, prefix: str = "lasting") -> "dist.ProcessGroupGloo":
        return dist.ProcessGroupGloo(dist.PrefixStore(prefix, store), rank, size, limit)

    _barrier(store, "arrived", size, timeout)  # a rank that is merely late must not use up the deadline
    deadline = timedelta(seconds=CONNECT_SECONDS + _SECONDS_PER_RANK * size)
    try:
        gloo = connect(deadline, "first")
    except Exception as error:
        store.compare_set("failure", "", f"rank {dist.get_rank()}: {error}")  # the first is the cause of the rest
    _barrier(store, "tried", size, max(timeout, 2 * deadline))
    if not store.check(["failure"]):
        return with_timeout(gloo, timeout, connect)
    if rank == 0:
        warnings.warn(
            "Gloo could not connect the ranks' hosts, so headers, objects and CPU tensors pass through the device, "
            "which is slower. Set GLOO_SOCKET_IFNAME to a network interface that all hosts share, such as the one in "
            f"NCCL_SOCKET_IFNAME. The first error was on {store.get('failure').decode(errors='replace')}",
            stacklevel=2,
        )
    return None


def with_timeout(
    gloo: "dist.ProcessGroupGloo", timeout: timedelta, reconnect: Callable[[timedelta], "dist.ProcessGroupGloo"]
) -> "dist.ProcessGroupGloo":
    """Return a group like `gloo` whose collectives may take `timeout`. Older torch fixes that on connecting."""
    if not hasattr(gloo, "set_timeout"):
        return reconnect(timeout)
    gloo.set_timeout(timeout)
    return gloo


def _barrier(store: dist.Store, name: str, size: int, timeout: timedelta) -> None:
    """Poll, because `Store.wait` would keep other threads from the store, and signals from their handlers."""
    end, pause = time.monotonic() + timeout.total_seconds(), 0.001
    count = store.add(name, 1)
    while count < size:
        if time.monotonic() > end:
            raise dist.DistError(
                f"Only {count} of {size} ranks reached their first collective within {timeout}. "
                "Make the call on every rank of the group."
            )
        time.sleep(pause)
        count, pause = store.add(name, 0), min(2 * pause, 0.05 + size / 2000)
