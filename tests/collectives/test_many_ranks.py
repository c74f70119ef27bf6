"""Limits that only a large job meets, brought down to a few ranks."""

import os
import resource
import warnings
from unittest import mock

import pytest
import torch.distributed as dist

import lightning_distplug as dp
from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.transport import slots
from lightning_distplug.lockstep.rounds import Round
from tests.ranks import run_ranks


def limit_with_room_for(files):
    """The limit is on a descriptor's number, and the lowest free number is always taken."""
    descriptors = [os.open(os.devnull, os.O_RDONLY) for _ in range(files)]
    for descriptor in descriptors:
        os.close(descriptor)
    return descriptors[-1] + 1


def test_a_soft_limit_on_open_files_is_raised_to_connect_the_hosts():
    def check():
        soft, hard = limit_with_room_for(2), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert dp.gather([dist.get_rank()]) == [0, 1, 2]
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > soft

    run_ranks(3, check)


def test_under_a_hard_limit_on_one_rank_all_fall_back_with_a_warning(hardware):
    def check():
        if dist.get_rank() == 1:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit_with_room_for(64 if hardware.name == "cuda" else 3),) * 2)
        with warnings.catch_warnings(record=True) as caught:
            assert dp.gather([dist.get_rank()]) == [0, 1, 2]
        return [str(each.message) for each in caught]

    (warning,), *others = hardware.run(3, check)
    assert "rank 1 needs" in warning and "ulimit -Hn" in warning
    assert others == [[], []]


@pytest.mark.parametrize("ranks", [1024, 65536])
def test_a_steps_note_fits_the_smallest_slot_and_a_longer_one_is_an_error_on_every_rank(ranks):
    def check():
        rank, channel = dist.get_rank(), Channel()
        streams = [(10**6 + stream, 2**32 - 1 - stream) for stream in range(4)]
        note = True, 3, False, streams, (True, 2, *(0.1 * number for number in range(8)))
        with mock.patch.object(slots, "slot_bytes", return_value=slots.slot_bytes(ranks)):
            full = Round(channel, "a step", note, bytes(1000 * rank))
            assert (full.notes(), full.payloads()) == ([note] * 2, [b"", bytes(1000)])
            for ask in (Round.notes, Round.payloads):
                with pytest.raises(CollectiveError, match=r"On rank 1, .* at a step is longer than the 216 bytes"):
                    ask(Round(channel, "a step", bytes(300 * rank)))
            assert Round(channel, "a step", rank).notes() == [0, 1]

    run_ranks(2, check)
