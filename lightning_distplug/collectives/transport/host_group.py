"""Connect a gloo group for host data beside another group, or agree that it cannot be done."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch.distributed as dist

CONNECT_SECONDS = 30.0
_SECONDS_PER_RANK = 0.25  # gloo connects every pair
_SPARE_FILES = 128  # for gloo's own use, and for what the program opens next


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
    deadline = timedelta(seconds=CONNECT_SECONDS + _SECONDS_PER_RANK * size)

    def connect(limit: timedelta, prefix: str = "lasting") -> "dist.ProcessGroupGloo":
        return dist.ProcessGroupGloo(dist.PrefixStore(prefix, store), rank, size, limit)

    def first_failure(stage: str, own_failure: str | None) -> str | None:
        """Wait for all ranks to end `stage`, and return the first failure of any. It is the cause of the rest."""
        key = f"{stage}/failure"
        if own_failure is not None:
            store.compare_set(key, "", own_failure)
        store.add(stage, 1)
        for _ in _polling(size, max(timeout, 2 * deadline)):
            if store.add(stage, 0) == size:
                break
        return store.get(key).decode(errors="replace") if store.check([key]) else None

    # Gloo aborts the process if it runs out of files, so no rank may start before all have made room.
    if (failure := first_failure("room", _make_room_for_sockets(size))) is None:
        try:
            gloo = connect(deadline, "first")
        except Exception as error:
            failure = (
                "Set GLOO_SOCKET_IFNAME to a network interface that all hosts share, such as the one in "
                f"NCCL_SOCKET_IFNAME. The first error was on rank {dist.get_rank()}: {error}"
            )
        if (failure := first_failure("connecting", failure)) is None:
            return with_timeout(gloo, timeout, connect)
    if rank == 0:
        warnings.warn(
            "Gloo could not connect the ranks' hosts, so headers, objects and CPU tensors pass through the job's own "
            f"backend, which is slower. {failure}",
            stacklevel=2,
        )
    return None


def _make_room_for_sockets(ranks: int) -> str | None:
    """Raise the soft limit on open files if a socket for each rank would not fit. If that cannot be done, say why."""
    if sys.platform == "win32":  # it has no such limit
        return None
    import resource

    # Older torch connects a second time while the first connections are open: see `with_timeout`.
    sockets = ranks if hasattr(dist.ProcessGroupGloo, "set_timeout") else 2 * ranks
    needed = len(os.listdir("/dev/fd")) + sockets + _SPARE_FILES
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (sys.maxsize if limit == resource.RLIM_INFINITY else limit for limit in limits)
    if needed > hard:
        return (
            f"It takes a socket for each of {ranks} ranks, so rank {dist.get_rank()} needs {needed} open files, but "
            f"its hard limit is {hard}. Raise the limit that `ulimit -Hn` shows, for example with docker's "
            "`--ulimit nofile=65536`."
        )
    if needed > soft:  # the program keeps all the room that it had before
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, soft + sockets + _SPARE_FILES), limits[1]))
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
