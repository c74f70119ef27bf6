"""What `compat/sharded.py` assumes of FSDP2 and of Lightning's strategy."""

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

from lightning_distplug.compat import sharded
from tests.ranks import run_ranks
from tests.sharded.support import needs_fsdp


def test_a_mesh_can_be_settled_before_it_is_made():
    strategy = ModelParallelStrategy(save_distributed_checkpoint=False)
    assert (strategy._data_parallel_size, strategy._tensor_parallel_size) == ("auto", "auto")
    assert (sharded.saves_shards(strategy), sharded.layer_sync(strategy)) == (False, None)


@needs_fsdp
def test_units_report_their_gathers_and_gradients():
    def run():
        from torch.distributed.fsdp import fully_shard

        net, gathered = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False)), []
        for each in (net[0], net):
            fully_shard(each)
        root, first = units = sharded.units_in(net)
        with sharded.reporting_gathers(), sharded.watching_gathers(gathered.append):
            loss = net(torch.ones(2)).sum()
        assert gathered == [root, first] and set(sharded.live_units()) == {root, first}
        assert set(sharded.names_in_graphs(net).values()) == {"0.weight", "0.bias", "1.weight"}
        loss.backward()
        assert not sharded.holds_gradients_back(net)
        assert sorted(each.numel() for each in sharded.gradients_of(net)) == [1, 2, 2]
        net.set_requires_gradient_sync(False)
        net(torch.ones(2)).sum().backward()
        assert sharded.holds_gradients_back(net)
        net(torch.ones(2))
        assert not sharded.is_dtensor(net[1].weight)
        sharded.reshard(units)
        assert set(net.parameters()) == sharded.parameters_of(units)

    run_ranks(2, run)
