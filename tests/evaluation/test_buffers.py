"""Validation uses the statistics that a checkpoint stores, and leaves other buffers to their rank."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, Subset

import lightning_distplug as dp
from tests.evaluation.scoring import Regressor, Samples, loader, make_trainer
from tests.hardware import only


def test_buffers_of_a_ranks_own_stay_its_own(hardware):
    class Accumulating(Regressor):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))
            self.register_buffer("bank", torch.zeros(1))

        def on_fit_start(self):
            self.bank = torch.zeros(1 + self.global_rank, device=self.device)
            self.register_buffer("graph", torch.eye(2).to_sparse(), persistent=False)

        def validation_step(self, batch):
            super().validation_step(batch)
            self.total += batch["id"].sum()

        def on_validation_epoch_end(self):
            self.log("total", self.total, reduce_fx="sum", sync_dist=True)

    def fit():
        trainer = hardware.trainer(dp.DistPlugStrategy(broadcast_buffers=False), max_epochs=2, num_sanity_val_steps=0)
        trainer.fit(Accumulating(), loader(16), loader(8))
        return trainer.callback_metrics["total"].item()

    assert hardware.run(2, fit) == [2 * 28] * 2


@pytest.mark.parametrize("broadcast", [True, False])
def test_a_bank_built_in_a_start_hook_gives_the_checkpoints_score(hardware, tmp_path, broadcast):
    class Banking(Regressor):
        def on_validation_epoch_start(self):
            self.bank = self.net(torch.linspace(0, 1, 5, device=self.device)[:, None]).mean()

        def validation_step(self, batch):
            self.log("loss", (self.net(batch["score"][:, None]) - self.bank).square().mean(), sync_dist=True)

    def fit():
        trainer = hardware.trainer(dp.DistPlugStrategy(broadcast_buffers=broadcast), max_epochs=1)
        trainer.fit(Banking(), loader(16), loader(13))
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return trainer.callback_metrics["loss"].item()

    scores = hardware.run(2, fit)
    (oracle,) = make_trainer().validate(Banking.load_from_checkpoint(tmp_path / "last.ckpt"), loader(13), verbose=False)
    assert scores == [pytest.approx(oracle["loss"], abs=1e-6)] * 2


@only("cpu")
def test_ranks_with_their_own_data_and_statistics_validate_as_under_stock(hardware):
    def score(strategy):
        own = DataLoader(Subset(Samples(32), range(16 * dist.get_rank(), 16 * dist.get_rank() + 16)), 4)
        trainer = hardware.trainer(strategy(broadcast_buffers=False), max_epochs=1, use_distributed_sampler=False)
        trainer.fit(Regressor(), own, own)
        return trainer.callback_metrics["loss"].item()

    for ours, stock in hardware.run(2, lambda: [score(dp.DistPlugStrategy), score(DDPStrategy)]):
        assert ours == pytest.approx(stock, rel=1e-6)


@only("sim")
def test_a_validation_step_makes_the_host_wait_no_more_than_under_stock(hardware):
    class Probe(Regressor):
        def on_validation_batch_start(self, batch, batch_idx):
            self.marks.append(hardware.totals().host_syncs)

    class Talking(Probe):
        def validation_step(self, batch):
            self.log("loss", self.all_gather(batch["score"]).mean(), sync_dist=True)

    class Reading(Probe):
        def validation_step(self, batch):
            self.log("loss", batch["score"].sum().item())

    def waits(module, strategy):
        model = module()
        model.marks = []
        hardware.trainer(strategy).validate(model, loader(48), verbose=False)
        return model.marks[-1] - model.marks[-4]

    def run():
        return [(waits(each, "distplug"), waits(each, "ddp")) for each in (Probe, Talking, Reading)]

    plain, talking, reading = hardware.run(2, run)[0]
    assert plain[0] <= plain[1] and talking[0] <= talking[1]
    assert reading[0] >= 3  # so the count can see a wait
