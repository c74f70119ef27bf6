"""Connect a gloo group for host data beside another group, or agree that it cannot be done."""

import time
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch.distributed as dist

CONNECT_SECONDS = 30.0
_SECONDS_PER_RANK = 0.25  # gloo connects every pair


def fresh_store(group: dist.ProcessGroup, store: dist.Store, timeout: timedelta) -> dist.Store:
    """Wait for all ranks, and return keys of `store` that no earlier start of the job has used."""
    store = dist.PrefixStore("distplug", store)
    return dist.PrefixStore(str(_meet(store, group.rank(), group.size(), timeout)), store)


def connect_host_group(
    group: dist.ProcessGroup, store: dist.Store, timeout: timedelta
) -> "dist.ProcessGroupGloo | None":
    """Return a gloo group of the same ranks, or `None` on all of them. They talk through `store` alone.

    That is from `fresh_store`, so a rank that is merely late does not use up the deadline.
    """
    rank, size = group.rank(), group.size()

    def connect(limit: timedelta, prefix: str = "lasting") -> "dist.ProcessGroupGloo":
        return dist.ProcessGroupGloo(dist.PrefixStore(prefix, store), rank, size, limit)

    deadline = timedelta(seconds=CONNECT_SECONDS + _SECONDS_PER_RANK * size)
    try:
        gloo = connect(deadline, "first")
    except Exception as error:
        store.compare_set("failure", "", f"rank {dist.get_rank()}: {error}")  # the first is the cause of the rest
    store.add("tried", 1)
    for _ in _polling(size, max(timeout, 2 * deadline)):
        if store.add("tried", 0) == size:
            break
    if not store.check(["failure"]):
        return with_timeout(gloo, timeout, connect)
    if rank == 0:
        warnings.warn(
            "Gloo could not connect the ranks' hosts, so headers, objects and CPU tensors pass through the job's own "
            "backend, which is slower. Set GLOO_SOCKET_IFNAME to a network interface that all hosts share, such as "
            f"the one in NCCL_SOCKET_IFNAME. The first error was on {store.get('failure').decode(errors='replace')}",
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


def _meet(store: dist.Store, rank: int, size: int, timeout: timedelta) -> int:
    """Wait for all ranks, and return a number that no earlier meeting in this store had.

    A store can outlive its group, as torchrun's does at a restart, with the keys of a meeting at any stage. Only a
    living rank 0 closes a meeting, and one that it has closed has no room for a newcomer.
    """
    if rank == 0:
        store.add("meetings", 1)
    joined, ticket = None, 0
    for _ in _polling(size, timeout):
        if (meeting := store.add("meetings", 0)) != joined:
            joined, ticket = meeting, store.add(f"{meeting}/arrived", 1)
        if rank == 0 and store.add(f"{meeting}/arrived", 0) == size:
            store.set(f"{meeting}/closed", "")
        if ticket <= size and store.check([f"{meeting}/closed"]):
            break
    return meeting


def _polling(size: int, timeout: timedelta) -> Iterator[None]:
    """`Store.wait` would keep other threads from the store, and signals from their handlers."""
    end, pause = time.monotonic() + timeout.total_seconds(), 0.001
    while time.monotonic() < end:
        yield
        time.sleep(pause)
        pause = min(2 * pause, 0.05 + size / 2000)
    raise dist.DistError(
        f"Not all {size} ranks reached their first collective within {timeout}. Make the call on every rank of the "
        "group."
    )
