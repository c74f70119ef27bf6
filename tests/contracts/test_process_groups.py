"""What the host plane needs of torch's process groups."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from lightning_distplug.collectives.transport.host_group import with_timeout
from lightning_distplug.compat.process_groups import store_of, timeout_of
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
