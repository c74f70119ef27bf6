"""A program written against 0.4.0. `python -m tests.released.program_0_4 FOLDER` stores what a release makes of it."""

import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, SumMetric

from tests.ranks import QUIET, run_ranks
from tests.released.program_0_2 import make_trainer
from tests.released.program_0_3 import ROWS, Noisy

KINDS = ("mid_epoch", "stopped", "ended_early")


class ByHand(Noisy):
    """Steps on every third batch, and moves its learning rate at each epoch's end."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.count, self.targets = False, SumMetric(), CatMetric()

    def training_step(self, rows, batch_idx):
        self.manual_backward(loss := super().training_step(rows) / 10)
        self.count.update(len(rows))
        self.targets.update(rows[:, 3])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("count", self.count, on_step=False, on_epoch=True)
        if batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_train_epoch_end(self):
        self.log("targets", self.targets.compute().sum())  # of all epochs so far
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class AtFourthBatch(pl.Callback):
    def __init__(self, action):
        self.action = action

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, 3):
            self.action(trainer)


def fit(*callbacks, resume=None):
    """Return the Trainer, and its weights and last scores. `EarlyStopping` ends the fit after two epochs of nine."""
    pl.seed_everything(0)
    callbacks = [*callbacks, EarlyStopping("count", patience=1)]
    module, trainer = ByHand(), make_trainer("distplug", max_epochs=9, callbacks=callbacks, **QUIET)
    trainer.fit(module, DataLoader(ROWS, 3, shuffle=True), ckpt_path=resume)
    scores = {name: trainer.callback_metrics[name] for name in ("loss_epoch", "count", "targets")}
    return trainer, {"weight": module.weight.detach(), "steps": trainer.global_step, **scores}


def store(folder):
    trainer, unbroken = fit(AtFourthBatch(lambda trainer: trainer.save_checkpoint(folder / "mid_epoch.ckpt")))
    trainer.save_checkpoint(folder / "ended_early.ckpt")
    fit(AtFourthBatch(lambda trainer: setattr(trainer, "should_stop", True)))[0].save_checkpoint(
        folder / "stopped.ckpt"
    )
    return unbroken


if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    release.mkdir(exist_ok=True)
    torch.save(run_ranks(2, store, release)[0], release / "unbroken_run.pt")
