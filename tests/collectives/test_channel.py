import random
from unittest import mock

import torch
import torch.distributed as dist

import lightning_distplug as dp
from lightning_distplug.collectives import channel
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.transport.host_plane import HostPlane
from tests.ranks import run_ranks


def rounds_of(call):
    """Return the bytes of each first round that `call` makes, and the number of its other rounds."""
    with (
        mock.patch.object(HostPlane, "start_swap", autospec=True, side_effect=HostPlane.start_swap) as swap,
        mock.patch.object(HostPlane, "start", autospec=True, side_effect=HostPlane.start) as transfer,
    ):
        call()
    return [each.args[1].inbox.nbytes for each in swap.call_args_list], transfer.call_count


def test_small_data_takes_one_round_trip():
    def check():
        return [
            rounds_of(lambda: dp.gather({"a": torch.ones(8 + dist.get_rank(), 10), "b": ["x"]})),
            rounds_of(lambda: dp.shuffle(torch.ones(32, 128), seed=1)),
        ]

    assert run_ranks(2, check) == [[([32768], 0)] * 2] * 2


def test_the_first_round_grows_only_while_long_messages_repeat():
    def check():
        long = [bytes(130_000)] * dist.get_rank()
        calls = [long, [], long, [], long, long, long, long, [], []]
        return [rounds_of(lambda data=data: dp.gather(data)) for data in calls]

    first, second = run_ranks(2, check)
    assert first == second
    assert [transfers for _, transfers in first] == [1, 0, 1, 0, 1, 1, 0, 0, 0, 0]
    assert [sent > 32768 for (sent,), _ in first] == [False] * 6 + [True] * 3 + [False]


def test_among_many_ranks_a_longer_message_repeats_the_round_in_place_of_a_transfer_for_each():
    def check():
        channel.FEW_RANKS = 0
        data, results = [bytes([dist.get_rank()]) * 20_000], []
        rounds = rounds_of(lambda: results.extend(dp.gather(data)))
        assert results == [bytes([rank]) * 20_000 for rank in range(3)]
        return rounds

    assert run_ranks(3, check) == [([3 * 16384, 3 * 32768], 0)] * 3


def test_any_sequence_of_swaps_delivers_every_message(on_ranks):
    """Lengths sit around the slots' edges and repeat, in groups and among some of their ranks."""

    def check():
        draw, rank = random.Random(0), dist.get_rank()
        groups = [(None, [0, 1, 2, 3]), (dist.group.WORLD, [0, 1, 2, 3]), (dist.new_group([0, 2, 3]), [0, 2, 3])]
        dp.gather(None)
        for _ in range(30):
            edge = draw.choice([20, 16384, 32768, 147_456, 262_144, 400_000])
            for _ in range(draw.randint(1, 5)):
                group, ranks = draw.choice(groups)
                present = sorted(draw.sample(ranks, 2)) if draw.random() < 0.25 else ranks
                lengths = [0, 1, edge - 17, edge - 16, edge - 15, edge]
                post = {(a, b): draw.randbytes(draw.choice(lengths)) for a in present for b in present}
                if rank in present:
                    received = Channel(group, present).swap([post[rank, peer] for peer in present])
                    assert list(map(bytes, received)) == [post[peer, rank] for peer in present]

    on_ranks(4, check)
