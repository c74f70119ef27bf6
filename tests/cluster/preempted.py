"""A job for torchrun, with loader workers. It waits in its third step until it is told to end."""

import time

import lightning.pytorch as pl
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch.utils.data import DataLoader

import lightning_distplug as dp
from lightning_distplug.lockstep.signals import Signals
from tests.ranks import QUIET
from tests.training.support import ROWS, Model, weights


class Waiting(Model):
    def training_step(self, batch):
        if self.global_step == 2:
            signals = next(each for each in self.trainer.strategy.components if isinstance(each, Signals))
            print("waiting for the signal", flush=True)
            while not signals.pending:
                time.sleep(0.05)
            time.sleep(0.5)  # for the workers to die, if they do
        return super().training_step(batch)


def fit(devices, checkpoint=None, model=Model):
    pl.seed_everything(0)
    options = {**QUIET, "enable_checkpointing": True, "callbacks": [OnExceptionCheckpoint(".")], "max_epochs": 1}
    trainer = pl.Trainer(strategy=dp.DistPlugStrategy(exact_train=True), accelerator="cpu", devices=devices, **options)
    trainer.fit(model := model(), DataLoader(ROWS[:60], 7, shuffle=True, num_workers=2), ckpt_path=checkpoint)
    return weights(model)


if __name__ == "__main__":
    fit(2, model=Waiting)
