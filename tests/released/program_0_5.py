"""A program written against 0.5.0. `python -m tests.released.program_0_5 FOLDER` stores what a release makes of it."""

import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from tests.ranks import QUIET, run_ranks
from tests.released.program_0_2 import make_trainer
from tests.released.program_0_3 import ROWS, Noisy
from tests.released.program_0_4 import AtFourthBatch


class Augmented:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + torch.rand(ROWS.shape[1]) / 10


def fit(*callbacks, resume=None):
    pl.seed_everything(0, workers=True)
    module, data = Noisy(), DataLoader(Augmented(), 2, shuffle=True, num_workers=3)
    make_trainer("distplug", max_epochs=2, callbacks=list(callbacks), **QUIET).fit(module, data, ckpt_path=resume)
    return module.weight.detach()


if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    release.mkdir(exist_ok=True)
    saver = AtFourthBatch(lambda trainer: trainer.save_checkpoint(release / "workers.ckpt"))
    torch.save(run_ranks(2, fit, saver)[0], release / "unbroken_weights.pt")
