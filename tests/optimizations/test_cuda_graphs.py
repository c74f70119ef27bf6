"""Children that are compiled apart into CUDA graphs do not overwrite each other's results."""

import pytest
import torch
from torch import nn

from lightning_distplug.optimizations import Compile
from tests.hardware import only
from tests.optimizations.support import Model, assert_same, batch_for, trainer_for, weights


class Towers(Model):
    def __init__(self):
        super().__init__(lambda: nn.ModuleList(nn.Sequential(nn.Linear(12, 3), nn.Tanh()) for _ in range(2)))
        self.kept = []

    def train_dataloader(self):
        return range(4)

    def val_dataloader(self):
        return range(3)

    def inputs(self, number):
        return batch_for(self.global_rank, number)[0].to(self.device)

    def training_step(self, number):
        with torch.no_grad():
            target = self.net[1](self.inputs(-number - 1))
        first, second = (tower(self.inputs(number)) for tower in self.net)
        return (first * second - target).square().mean()

    def validation_step(self, number):
        self.kept += [tower(self.inputs(number)) for tower in self.net]


class InTurn(Towers):
    """As in a GAN, one child's backward pass is still to come when another has had its own and runs again."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, number):
        first = self.net[0](self.inputs(number))
        self.manual_backward((first.detach() * self.net[1](self.inputs(number))).mean())
        self.manual_backward((first * self.net[1](self.inputs(number))).square().mean())
        if number % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


@pytest.mark.slow
@only("cpu", "cuda")
def test_kept_outputs_and_accumulated_gradients_are_those_of_the_uncompiled_run(hardware):
    def result(model, plan, **flags):
        trainer_for(plan, {"find_unused_parameters": True}, on=hardware, max_epochs=2, **flags).fit(model)
        return weights(model), model.kept

    def work():
        from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

        from tests.simgpu import cuda_graphs

        trees = cuda_graphs.install() if hardware.name == "cpu" else None
        for model, flags in [
            (Towers, {}),
            (Towers, {"accumulate_grad_batches": 2, "val_check_interval": 3}),
            (InTurn, {}),
        ]:
            compiled = result(model(), [Compile(mode="reduce-overhead")], **flags)
            assert_same(compiled, result(model(), [], **flags), 1e-8)
        assert trees is None or 2 <= trees.longest <= 6  # never more than one step's graphs
        assert not CUDAGraphTreeManager.user_invoked_mark_step()  # or the user's own graphs would never start anew

    hardware.run(1, work, deadline=400)
