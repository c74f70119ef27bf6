"""A group's two planes: the host's, for headers, objects and CPU tensors, and the device's. Made on first use."""

import sys
import weakref
from collections import deque
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from lightning_distplug.collectives.attendance import unannounced
from lightning_distplug.collectives.group import backend_device, membership
from lightning_distplug.collectives.transport.device_plane import DevicePlane
from lightning_distplug.collectives.transport.host_group import connect_host_group
from lightning_distplug.collectives.transport.host_plane import HostPlane, StagedHostPlane
from lightning_distplug.collectives.transport.socket_mesh import connect_sockets
from lightning_distplug.collectives.transport.socket_plane import SocketPlane
from lightning_distplug.compat.process_groups import store_of, timeout_of


@dataclass
class _Connections:
    """Each changes only in calls among all of the group's ranks, so all hold the same. None may refer to the group."""

    tried_to_connect: bool = False
    host: HostPlane | SocketPlane | None = None
    gradient_group: dist.ProcessGroup | None = None
    longest_messages: deque[int] = field(default_factory=lambda: deque([0], maxlen=2))


_CONNECTIONS: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Connections]" = weakref.WeakKeyDictionary()


def _connections(group: dist.ProcessGroup) -> _Connections:
    return _CONNECTIONS.get(group) or _CONNECTIONS.setdefault(group, _Connections())


def longest_messages(group: dist.ProcessGroup) -> deque[int]:
    """Return the longest message's length in each of the last two swaps among all of the group's ranks."""
    return _connections(group).longest_messages


def host_plane(group: dist.ProcessGroup, all_present: bool) -> HostPlane | SocketPlane | StagedHostPlane:
    """Return the way for CPU bytes. Only a call among all of the group's ranks can connect one."""
    known = _connections(group)
    if all_present and not known.tried_to_connect:
        known.tried_to_connect = True
        known.host = _connect(group)
    if known.host is not None:
        return known.host
    members = membership(group)
    if members.cpu_backend is not None:
        return HostPlane(group, members.places)
    # Some of a group's ranks only ever talk in pairs, for which the default group's plane does as well.
    borrowed = None if all_present else _connections(dist.group.WORLD).host  # type: ignore[arg-type]
    return borrowed or StagedHostPlane(group, backend_device(group))


def _connect(group: dist.ProcessGroup) -> HostPlane | SocketPlane | None:
    """Return a plane that serves the host better than `group` itself, if there is one."""
    members, device_type = membership(group), backend_device(group).type
    if members.cpu_backend == "gloo":
        return _socket_plane(group, HostPlane(group, members.places), device_type)
    if members.cpu_backend is not None:
        return None
    timeout = timeout_of(group, device_type)
    if (gloo := connect_host_group(group, store_of(group), timeout)) is None:
        return None
    plane = HostPlane(gloo, members.places, timeout)
    return _socket_plane(group, plane, device_type) or plane


def _socket_plane(group: dist.ProcessGroup, gloo: HostPlane, device_type: str) -> SocketPlane | None:
    ranks, group_now = membership(group).ranks, weakref.proxy(group)
    if sys.platform != "linux" or (sockets := connect_sockets(gloo, group.rank(), len(ranks))) is None:
        return None
    by_rank = {ranks[place]: each for place, each in sockets.items()}
    return SocketPlane(by_rank, ranks, lambda: timeout_of(group_now, device_type))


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
