"""What `compat/sharded.py` assumes of FSDP2 and of Lightning's strategy."""

import pytest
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


@needs_fsdp
def test_a_unit_that_has_run_can_gather_in_bfloat16_and_then_in_float32_again():
    def run():
        from torch.distributed.fsdp import fully_shard

        def dtypes(of_input):
            net.zero_grad()
            output = net(torch.ones(2, dtype=of_input))
            output.sum().backward()
            return output.dtype, net.weight.grad.dtype

        fully_shard(net := nn.Linear(2, 2))
        assert dtypes(torch.float32) == (torch.float32, torch.float32)
        with sharded.gathering_in_bfloat16(sharded.units_in(net)):
            assert dtypes(torch.bfloat16) == (torch.bfloat16, torch.float32)
        assert dtypes(torch.float32) == (torch.float32, torch.float32)

    run_ranks(2, run)


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_folder_of_shards_has_an_index_behind_a_path_or_a_url(scheme, tmp_path):
    def run():
        from torch.distributed import checkpoint as dcp

        dcp.save({"state_dict": {"weight": torch.ones(2)}}, checkpoint_id=f"{scheme}{tmp_path}/shards")
        return sharded.index_of_shards(f"{scheme}{tmp_path}/shards").planner_data

    assert run_ranks(1, run) == [{"state_dict.weight": ("state_dict", "weight")}]
