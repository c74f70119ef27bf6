"""Ranks on one machine talk over Unix sockets, and all stay on gloo if one cannot."""

import gc
import os
import random
import resource
import signal
import socket
import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import lightning_distplug as dp
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.transport import planes, socket_mesh
from tests.collectives.test_planes import NOTHING, move_host_data
from tests.hardware import only
from tests.ranks import run_ranks


def plane_name():
    return type(planes.host_plane(dist.group.WORLD, True)).__name__


def own_temporary_folder(name="tmp"):
    folder = Path(f"{name}{dist.get_rank()}").resolve()
    folder.mkdir()
    tempfile.tempdir = str(folder)
    return folder


def unix_sockets():
    return len(psutil.Process().net_connections("unix"))


def test_sockets_leave_no_file_and_close_with_their_group():
    def check():
        folder, before = own_temporary_folder(), unix_sockets()
        group = dist.new_group([0, 1, 2])
        move_host_data(group)
        assert (unix_sockets() - before, list(folder.iterdir())) == (2, [])
        dist.destroy_process_group(group)
        del group
        gc.collect()
        assert unix_sockets() == before

    run_ranks(3, check)


@only("sim")
@pytest.mark.parametrize("backend", ["simccl", "cpu:gloo,sim:simccl"])
def test_a_devices_ranks_use_sockets_too(hardware, backend):
    def check():
        socket_mesh.MOST_RANKS = 3
        with hardware.costs() as costs:
            move_host_data()
        assert costs == NOTHING
        return plane_name()

    assert hardware.run(3, check, backend=backend) == ["SocketPlane"] * 3


@pytest.mark.parametrize("obstacle", ["long path", "no folder", "bind", "connect", "accept", "too many ranks"])
def test_if_one_rank_cannot_connect_all_stay_on_gloo_without_a_word(obstacle):
    def check():
        is_hindered, before = dist.get_rank() == 1, unix_sockets()
        folder = own_temporary_folder("x" * 120 if is_hindered and obstacle == "long path" else "tmp")
        if obstacle == "too many ranks":
            socket_mesh.MOST_RANKS = 2
        elif is_hindered and obstacle == "no folder":
            tempfile.tempdir = str(folder / "missing")
        elif is_hindered and obstacle != "long path":
            mock.patch.object(socket.socket, obstacle, side_effect=FileNotFoundError).start()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            move_host_data()
        return plane_name(), unix_sockets() - before, list(folder.iterdir()), list(map(str, caught))

    assert run_ranks(3, check) == [("HostPlane", 0, [], [])] * 3


def test_any_transfers_arrive_whole_and_in_order():
    """Some pairs have none, some more pieces than one system call takes, and some more bytes than a socket holds."""

    def check():
        draw, rank = random.Random(0), dist.get_rank()
        pairs = [(source, target) for source in range(3) for target in range(3)]
        dp.gather(None)
        for _ in range(25):
            kinds = [[], [1], [0, 7, 0], [3] * 2500, [3_000_001], [700_000, 1, 900_000]]
            post = {pair: [draw.randbytes(size) for size in draw.choice(kinds)] for pair in pairs}
            sends = [
                (peer, torch.frombuffer(bytearray(b"." + piece), dtype=torch.uint8)[1:])
                for peer in range(3)
                for piece in post[rank, peer]
            ]
            expected = [(peer, piece) for peer in range(3) for piece in post[peer, rank]]
            receives = [(peer, torch.empty(len(piece), dtype=torch.uint8)) for peer, piece in expected]
            Channel().transfer(sends, receives)
            assert [(peer, landed.numpy().tobytes()) for peer, landed in receives] == expected
        return plane_name()

    assert run_ranks(3, check) == ["SocketPlane"] * 3


def test_a_process_may_have_more_open_files_than_select_allows():
    def check():
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        for _ in range(1100):
            os.dup(1)
        move_host_data()
        return plane_name()

    assert run_ranks(2, check) == ["SocketPlane"] * 2


def test_a_late_rank_is_waited_for_until_the_groups_timeout_and_then_named():
    def check():
        rank, hasty = dist.get_rank(), dist.new_group(timeout=timedelta(seconds=2))
        dp.gather(None, group=hasty)
        time.sleep(0.3 * rank)
        assert dp.gather([rank], group=hasty) == [0, 1, 2]
        if rank < 2:
            with pytest.raises(dist.DistNetworkError, match=r"Timed out waiting 2000ms for rank 2\."):
                dp.gather([rank], group=hasty)
            with pytest.raises(dist.DistError, match="An earlier collective on this group has not finished"):
                dp.gather([rank], group=hasty)
        dist.barrier()

    run_ranks(3, check)


def test_a_rank_sleeps_through_a_long_wait():
    def check():
        dp.gather(None)
        time.sleep(2 * dist.get_rank())
        before = time.thread_time()
        assert dp.gather([dist.get_rank()]) == [0, 1]
        return time.thread_time() - before

    assert run_ranks(2, check)[0] < 0.2


@pytest.mark.parametrize("size", [1, 5_000_000])
def test_a_rank_that_has_gone_is_named(size):
    def check():
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
        dp.gather(None)
        if rank == 0:
            with pytest.raises(dist.DistNetworkError, match="Connection closed by rank 1"):
                Channel().transfer([(1, torch.ones(size))], [(1, torch.empty(size))])

    run_ranks(2, check, backend=None, prepare=lambda rank, _: os.environ.update(RANK=str(rank)))


@pytest.mark.parametrize("other_call", ["a swap", "a longer transfer"])
def test_ranks_in_different_calls_do_not_take_each_others_bytes(other_call):
    def transfer(size):
        peer, content = 1 - dist.get_rank(), torch.ones(size, dtype=torch.uint8)
        Channel().transfer([(peer, content)], [(peer, content.clone())])

    def check():
        dp.gather(None)
        theirs = (lambda: dp.gather(None)) if other_call == "a swap" else (lambda: transfer(20_000))
        with pytest.raises(dist.DistError, match=f"Rank {1 - dist.get_rank()} is in another collective"):
            theirs() if dist.get_rank() else transfer(16384)  # as long as a swap's slot

    run_ranks(2, check)


def test_a_signal_handler_may_run_during_a_call_but_cannot_make_one():
    def check():
        rank, refusals = dist.get_rank(), []

        def handler(*_):
            with pytest.raises(dist.DistError, match="one call at a time") as refusal:
                dp.gather([-1])
            refusals.append(refusal)

        dp.gather(None)
        if rank:
            time.sleep(1.5)
        else:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.4)
        return dp.gather([rank]), dp.gather([rank + 2]), len(refusals)

    assert run_ranks(2, check) == [([0, 1], [2, 3], 1), ([0, 1], [2, 3], 0)]
