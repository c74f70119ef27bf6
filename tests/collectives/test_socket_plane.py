"""Moving bytes over sockets, of both kinds."""

import os
import random
import resource
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lightning_distplug as dp
from lightning_distplug.collectives.channel import Channel
from tests import ranks
from tests.collectives.test_planes import move_host_data
from tests.collectives.test_socket_mesh import plane_name
from tests.host_planes import use_host_plane


@pytest.fixture(params=["Unix", "TCP"])
def run_ranks(request):
    def prepare(rank, _):
        use_host_plane(plane)
        os.environ["RANK"] = str(rank)

    plane = request.param
    return lambda *args, **kwargs: ranks.run_ranks(*args, prepare=prepare, **kwargs)


def test_a_swap_sends_its_message_and_not_the_empty_room_of_its_slot(run_ranks):
    def check():
        dp.gather(None)
        with mock.patch("os.writev", side_effect=os.writev) as write:
            received = Channel().swap([b"x" * 100] * 2)
        assert received == [b"x" * 100] * 2
        return sum(len(buffer) for call in write.call_args_list for buffer in call.args[1])

    assert run_ranks(2, check) == [132, 132]  # with the stream's label and the slot's


def test_any_transfers_arrive_whole_and_in_order(run_ranks):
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


def test_a_process_may_have_more_open_files_than_select_allows(run_ranks):
    def check():
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        for _ in range(1100):
            os.dup(1)
        move_host_data()
        return plane_name()

    assert run_ranks(2, check) == ["SocketPlane"] * 2


def test_a_late_rank_is_waited_for_until_the_groups_timeout_and_then_named(run_ranks):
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


def test_a_rank_sleeps_through_a_long_wait(run_ranks):
    def check():
        dp.gather(None)
        time.sleep(2 * dist.get_rank())
        before = time.thread_time()
        assert dp.gather([dist.get_rank()]) == [0, 1]
        return time.thread_time() - before

    assert run_ranks(2, check)[0] < 0.2


@pytest.mark.parametrize("size", [1, 5_000_000])
def test_a_rank_that_has_gone_is_named(run_ranks, size):
    def check():
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
        dp.gather(None)
        if rank == 0:
            with pytest.raises(dist.DistNetworkError, match="Connection closed by rank 1"):
                Channel().transfer([(1, torch.ones(size))], [(1, torch.empty(size))])

    run_ranks(2, check, backend=None)


@pytest.mark.parametrize("other_call", ["a swap", "a longer transfer"])
def test_ranks_in_different_calls_do_not_take_each_others_bytes(run_ranks, other_call):
    def transfer(size):
        peer, content = 1 - dist.get_rank(), torch.ones(size, dtype=torch.uint8)
        Channel().transfer([(peer, content)], [(peer, content.clone())])

    def check():
        dp.gather(None)
        theirs = (lambda: dp.gather(None)) if other_call == "a swap" else (lambda: transfer(20_000))
        with pytest.raises(dist.DistError, match=f"Rank {1 - dist.get_rank()} is in another collective"):
            theirs() if dist.get_rank() else transfer(16384)  # as long as a swap's slot

    run_ranks(2, check)


def test_a_signal_handler_may_run_during_a_call_but_cannot_make_one(run_ranks):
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
