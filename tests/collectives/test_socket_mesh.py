"""Ranks connect by Unix sockets, or else by TCP, and all stay on gloo if one can do neither."""

import gc
import os
import socket
import struct
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from lightning_distplug.collectives.transport import listeners, planes, socket_mesh
from tests.collectives.test_planes import NOTHING, move_host_data
from tests.hardware import only
from tests.host_planes import use_host_plane
from tests.ranks import run_ranks


@pytest.fixture(autouse=True)
def on_loopback(isolated):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def plane_name():
    return type(planes.host_plane(dist.group.WORLD, True)).__name__


def open_sockets():
    return {each.fd: each for each in psutil.Process().net_connections("all")}


def own_addresses():
    """Return this end of each link: a host's address, or "Unix"."""
    descriptors = planes.host_plane(dist.group.WORLD, True)._links.values()
    links = map(open_sockets().get, descriptors)
    return ["Unix" if each.family == socket.AF_UNIX else each.laddr.ip for each in links]


def own_temporary_folder(name="tmp"):
    folder = Path(f"{name}{dist.get_rank()}").resolve()
    folder.mkdir()
    tempfile.tempdir = str(folder)
    return folder


def move_without_a_trace(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        move_host_data()
    assert (list(folder.iterdir()), list(map(str, caught))) == ([], [])


@pytest.mark.parametrize("plane", ["Unix", "TCP"])
def test_sockets_leave_no_file_or_listener_and_close_with_their_group(plane):
    def check():
        use_host_plane(plane)
        folder, group = own_temporary_folder(), dist.new_group([0, 1, 2])
        before = open_sockets()
        move_host_data(group)
        ours = open_sockets().keys() - before.keys()
        assert (len(ours), list(folder.iterdir())) == (2, [])
        dist.barrier()
        dist.destroy_process_group(group)
        del group
        gc.collect()
        assert not ours & open_sockets().keys()

    run_ranks(3, check)


@only("sim")
@pytest.mark.parametrize("plane", ["Unix", "TCP"])
@pytest.mark.parametrize("backend", ["simccl", "cpu:gloo,sim:simccl"])
def test_a_devices_ranks_use_sockets_too(hardware, backend, plane):
    def check():
        use_host_plane(plane)
        with hardware.costs() as costs:
            move_host_data()
        assert costs == NOTHING
        return plane_name()

    assert hardware.run(3, check, backend=backend) == ["SocketPlane"] * 3


@pytest.mark.parametrize("obstacle", [None, "long path", "no folder"])
def test_tcp_serves_only_if_a_rank_has_no_unix_socket(obstacle):
    def check():
        is_hindered = dist.get_rank() == 1
        folder = own_temporary_folder("x" * 120 if is_hindered and obstacle == "long path" else "tmp")
        if is_hindered and obstacle == "no folder":
            tempfile.tempdir = str(folder / "missing")
        move_without_a_trace(folder)
        return own_addresses()

    assert run_ranks(3, check) == [["127.0.0.1" if obstacle else "Unix"] * 2] * 3


def stays_on_gloo():
    folder, before = own_temporary_folder(), open_sockets().keys()
    move_without_a_trace(folder)
    assert plane_name() == "HostPlane"
    assert open_sockets().keys() == before


@pytest.mark.parametrize("obstacle", ["bind", "connect", "accept", "too many ranks"])
def test_if_one_rank_cannot_connect_all_stay_on_gloo_without_a_word(obstacle):
    def check():
        if obstacle == "too many ranks":
            socket_mesh.MOST_RANKS = 2
        elif dist.get_rank() == 1:
            mock.patch.object(socket.socket, obstacle, side_effect=PermissionError).start()
        stays_on_gloo()

    run_ranks(3, check)


@pytest.mark.parametrize(
    "setting", [{"GLOO_DEVICE_TRANSPORT": "TCP_TLS"}, {"GLOO_SOCKET_IFNAME": "lo,lo"}, {"GLOO_SOCKET_IFNAME": "none0"}]
)
def test_what_only_gloo_can_do_keeps_tcp_off(setting):
    def check():
        use_host_plane("TCP")
        if dist.get_rank() == 1:
            os.environ.update(setting)
        stays_on_gloo()

    run_ranks(2, check)


@pytest.mark.parametrize("greeting", [b"", b"GET /", bytes(16) + struct.pack("!q", 1)], ids=["none", "short", "forged"])
def test_a_caller_without_the_secret_is_not_taken_for_a_rank(greeting):
    @contextmanager
    def called_by_a_stranger():
        with listeners.on_gloos_network() as listener, socket.create_connection(listener.getsockname()) as stranger:
            stranger.sendall(greeting)
            yield listener

    def check():
        use_host_plane("TCP")
        if dist.get_rank() == 0:
            socket_mesh.WAYS, socket_mesh.CONNECT_SECONDS = [called_by_a_stranger], 1
        stays_on_gloo()

    run_ranks(2, check)
