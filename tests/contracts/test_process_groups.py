"""What the host plane needs of torch's process groups."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from lightning_distplug.collectives.transport.host_group import with_timeout
from lightning_distplug.compat.process_groups import collective_count, store_of, timeout_of
from lightning_distplug.compat.transfers import counting_transfers
from tests.ranks import run_ranks


def test_a_group_knows_its_timeout(hardware):
    def check():
        return timeout_of(dist.new_group(timeout=timedelta(seconds=77)), hardware.device.type)

    assert hardware.run(1, check) == [timedelta(seconds=77)]


def test_a_gloo_group_takes_another_timeout_than_it_connected_with():
    def check():
        def connect(timeout):
            store = dist.PrefixStore(str(timeout), store_of(dist.group.WORLD))
            dist.barrier()
            return dist.ProcessGroupGloo(store, dist.get_rank(), 2, timeout)

        long, short = timedelta(hours=1), timedelta(seconds=1)
        gloo = with_timeout(connect(long), short, connect)
        pairs = connect(long + short)
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="Timed out waiting 1000ms"):
                gloo.alltoall_base(torch.ones(2), torch.ones(2), [], []).wait()
            with pytest.raises(RuntimeError, match="Timed out waiting 1000ms"):
                pairs.recv([torch.ones(2)], 1, 0).wait(short)
        dist.barrier()

    run_ranks(2, check)


def test_sends_and_receives_are_counted_on_every_backend(hardware):
    def check():
        peer, one = 1 - dist.get_rank(), torch.ones(1, device=hardware.device)
        pairs = [dist.P2POp(dist.isend, one, peer), dist.P2POp(dist.irecv, one.clone(), peer)]
        counts = [collective_count()]
        with counting_transfers(hardware.device):
            (dist.send if peer else dist.recv)(one, peer)
            counts.append(collective_count())
            for work in dist.batch_isend_irecv(pairs):
                work.wait()
            counts.append(collective_count())
        assert counts[0] < counts[1] < counts[2]

    hardware.run(2, check)
