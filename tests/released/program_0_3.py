"""A program written against 0.3.0. `python -m tests.released.program_0_3 FOLDER` stores what a release makes of it."""

import random
import sys
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

import lightning_distplug as dp
from tests.ranks import QUIET, run_ranks
from tests.released.program_0_2 import Line, make_trainer

KINDS = ("shuffled", "stream", "micro")
ROWS = (torch.arange(40 * 4.0) ** 1.5).sin().view(40, 4)


class Noisy(Line):
    def training_step(self, rows):
        return super().training_step(rows + torch.rand_like(rows) * (random.random() + np.random.rand()))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class SaveThirdBatch(pl.Callback):
    """Its gradient has not been used yet."""

    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (0, 2):
            trainer.save_checkpoint(self.path)


def fit(kind, resume=None, save_in=None):
    """Return the weights after two epochs. A resumed run starts from another seed."""
    pl.seed_everything(0 if resume is None else 1)
    options = {**QUIET, "max_epochs": 2, "accumulate_grad_batches": 2}
    if save_in is not None:
        options["callbacks"] = [SaveThirdBatch(save_in / f"{kind}.ckpt")]
    loader = DataLoader(Stream(), 3) if kind == "stream" else DataLoader(ROWS, 7 if kind == "micro" else 3, True)
    strategy = dp.DistPlugStrategy(exact_train=True, micro_batch_size=2) if kind == "micro" else "distplug"
    module = Noisy()
    make_trainer(strategy, **options).fit(module, loader, ckpt_path=resume)
    return module.weight.detach()


if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    unbroken = {kind: run_ranks(2, fit, kind, save_in=release)[0] for kind in KINDS}
    torch.save(unbroken, release / "unbroken_weights.pt")
