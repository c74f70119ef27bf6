"""The simulated device catches what it claims to, and the fixture runs a Trainer on each kind of hardware."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.hardware import only
from tests.ranks import QUIET
from tests.simgpu import build


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(6, 1))

    def training_step(self, batch):
        self.ran_on = batch.device
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_stock_ddp_gives_one_devices_weights(hardware):
    data = torch.randn(8, 2, 3, generator=torch.Generator().manual_seed(0))

    def fit():
        model = Net()
        hardware.trainer("ddp_find_unused_parameters_true", max_epochs=2).fit(model, DataLoader(data, batch_size=4))
        assert model.ran_on == hardware.device
        return model.to(hardware.device).state_dict()

    oracle = Net()
    pl.Trainer(accelerator="cpu", max_epochs=2, **QUIET).fit(oracle, DataLoader(data, batch_size=8))
    for weights in hardware.run(2, fit):
        torch.testing.assert_close(weights, oracle.state_dict())
    assert not hasattr(torch, "sim")


@only("sim")
def test_it_has_a_gpus_rules_and_counts_costs(hardware):
    def check():
        x = torch.ones(4, 4, device=hardware.device)
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(4)
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(4))
        with pytest.raises(RuntimeError, match="contiguous"):
            dist.all_reduce(x[:, ::2])
        with pytest.raises(RuntimeError, match="different call"):
            dist.all_reduce(x[: 1 + dist.get_rank()])
        groups = [dist.group.WORLD, dist.new_group()]
        with pytest.raises(RuntimeError, match="different call"):
            dist.all_reduce(x, group=groups[dist.get_rank()], async_op=True)
        with pytest.raises(RuntimeError, match="different call"):
            dist.all_reduce(x) if dist.get_rank() else dist.destroy_process_group()

        with hardware.costs() as costs:
            dist.all_reduce(x)
            assert x[0, 0].item() == 2
        assert costs.host_syncs == 1
        assert [(call.op, call.bytes_in) for call in costs.calls] == [("all_reduce", 64)]
        with hardware.costs() as costs:
            torch.ones(100).to(hardware.device, non_blocking=True)
        assert (costs.host_syncs, costs.allocated_bytes, costs.calls) == (0, 400, [])

        torch.manual_seed(0)
        host_state, first = torch.get_rng_state(), nn.functional.dropout(x)
        assert torch.equal(torch.get_rng_state(), host_state)
        assert not torch.equal(nn.functional.dropout(x), first)
        torch.manual_seed(0)
        assert torch.equal(nn.functional.dropout(x), first)

    hardware.run(2, check)


@pytest.mark.parametrize(("compiler", "reason"), [("no-such-compiler", "no C++ compiler"), ("false", "does not build")])
def test_a_failed_build_says_why(compiler, reason, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    assert reason in build.build.__wrapped__()
    assert not build.library_path().exists()
