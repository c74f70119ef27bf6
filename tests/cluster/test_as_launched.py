"""Fits on a device in a process group that Lightning starts, which binds it to the device and connects at once."""

import inspect

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.hardware import only
from tests.same import assert_same
from tests.training.support import OWN_DATA, ROWS, Model, by_hand, own_loader, weights

SIZES, BAD = [24, 12], [4, 28]


@only("sim", "cuda")
@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_uneven_data_and_skipped_steps_with_ddps_options(hardware, option):
    class OwnShare(Model):
        def train_dataloader(self):
            return own_loader(SIZES)

        def validation_step(self, batch):
            return batch

    def fit():
        model, outputs = OwnShare(bad=BAD), dp.GatherOutputs()
        if option == "find_unused_parameters":
            model.spare = nn.Parameter(torch.ones(1))
        hardware.trainer(dp.DistPlugStrategy(**{option: True}), limit_val_batches=0, **OWN_DATA).fit(model)
        assert getattr(model, "spare", 1) == 1  # no weight decay without a gradient
        if "device_id" in inspect.getsource(pl.strategies.DDPStrategy.setup_distributed):
            assert dist.group.WORLD.bound_device_id == hardware.device

        hardware.trainer(callbacks=[outputs]).validate(model, DataLoader(ROWS[:7], 2), verbose=False)
        assert_same(outputs.outputs, [ROWS[:7]])
        rows = ROWS[: 1 + dist.get_rank()].to(hardware.device)
        assert_same(dp.unshuffle(*dp.shuffle(rows)), rows)
        assert_same(dp.gather(rows, group=dist.new_group([0, 1])).cpu(), ROWS[[0, 0, 1]])
        return weights(model)

    for found in hardware.run_unconnected(2, fit):
        torch.testing.assert_close(found, by_hand(SIZES, bad=BAD))
