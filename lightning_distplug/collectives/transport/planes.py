"""A group's host plane, for headers, objects and CPU tensors, and our keys in its store. Made on first use."""

import weakref
from collections import deque
from dataclasses import dataclass, field

import torch.distributed as dist

from lightning_distplug.collectives.group import backend_device, membership
from lightning_distplug.collectives.transport.host_group import connect_host_group, fresh_store
from lightning_distplug.collectives.transport.host_plane import HostPlane, StagedHostPlane
from lightning_distplug.compat.process_groups import store_of, timeout_of


@dataclass
class _Connections:
    """Each changes only in calls among all of the group's ranks, so all hold the same. None may refer to the group."""

    tried_to_connect: bool = False
    store: dist.Store | None = None
    host: HostPlane | None = None
    longest_messages: deque[int] = field(default_factory=lambda: deque([0], maxlen=2))


_CONNECTIONS: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Connections]" = weakref.WeakKeyDictionary()


def _connections(group: dist.ProcessGroup) -> _Connections:
    return _CONNECTIONS.get(group) or _CONNECTIONS.setdefault(group, _Connections())


def longest_messages(group: dist.ProcessGroup) -> deque[int]:
    """Return the longest message's length in each of the last two swaps among all of the group's ranks."""
    return _connections(group).longest_messages


def own_store(group: dist.ProcessGroup) -> dist.Store:
    """Return this package's keys in the group's store. The first call waits for all ranks."""
    known = _connections(group)
    if known.store is None:
        # Disjoint groups that were split from one may share their keys.
        store = dist.PrefixStore(f"from{membership(group).ranks[0]}", store_of(group))
        known.store = fresh_store(group, store, timeout_of(group, backend_device(group).type))
    return known.store


def host_plane(group: dist.ProcessGroup, all_present: bool) -> HostPlane | StagedHostPlane:
    """Return the way for CPU bytes. Only a call among all of the group's ranks can connect one."""
    known = _connections(group)
    if all_present and not known.tried_to_connect:
        known.tried_to_connect = True
        known.host = _connect(group)
    # Some of a group's ranks only ever talk in pairs, for which the default group's plane does as well.
    if plane := known.host or (None if all_present else _connections(dist.group.WORLD).host):  # type: ignore[arg-type]
        return plane
    members = membership(group)
    return HostPlane(group, members.places) if members.cpu_backend else StagedHostPlane(group, backend_device(group))


def _connect(group: dist.ProcessGroup) -> HostPlane | None:
    """Even beside gloo: on a group of their own, our messages cannot pair up with the user's collectives."""
    members = membership(group)
    if members.cpu_backend not in (None, "gloo"):
        return None
    timeout = timeout_of(group, backend_device(group).type)
    gloo = connect_host_group(group, dist.PrefixStore("host", own_store(group)), timeout)
    return None if gloo is None else HostPlane(gloo, members.places, timeout)
