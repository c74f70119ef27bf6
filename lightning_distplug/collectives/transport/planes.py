"""A group's two planes: the host's, for headers, objects and CPU tensors, and the device's. Made on first use."""

import weakref
from collections import deque
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from lightning_distplug.collectives.group import backend_device, membership
from lightning_distplug.collectives.participants import unannounced
from lightning_distplug.collectives.transport.device_plane import DevicePlane
from lightning_distplug.collectives.transport.host_group import connect_host_group, fresh_store
from lightning_distplug.collectives.transport.host_plane import HostPlane, StagedHostPlane
from lightning_distplug.compat.process_groups import store_of, timeout_of


@dataclass
class _Connections:
    """Each changes only in calls among all of the group's ranks, so all hold the same. None may refer to the group."""

    tried_to_connect: bool = False
    store: dist.Store | None = None
    host: HostPlane | None = None
    gradient_group: dist.ProcessGroup | None = None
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
        known.store = fresh_store(group, store_of(group), timeout_of(group, backend_device(group).type))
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


def device_plane(group: dist.ProcessGroup, device: torch.device, differentiable: bool) -> DevicePlane:
    """Return the way for device tensors. All of the group's ranks must ask together.

    With `find_unused_parameters`, DDP starts an all-reduce earlier in one rank's backward pass than in another's. On
    one communicator it could then pair with a collective of ours, so differentiable calls get their own. Only all of
    a job's ranks together can make one.
    """
    known, members = _connections(group), membership(group)
    if not differentiable or members.ranks != list(range(dist.get_world_size())):
        return DevicePlane(group, device)
    if known.gradient_group is None:
        timeout, backend = timeout_of(group, device.type), members.device_backends[device.type]
        known.gradient_group = unannounced(dist.new_group, timeout=timeout, backend=backend)
    return DevicePlane(known.gradient_group, device)
