"""A program written against 0.2.1. `python -m tests.released.program_0_2 FOLDER` stores what a release makes of it."""

import contextlib
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_distplug as dp
from tests.ranks import QUIET, run_ranks

KINDS = ("exact", "stateful")
SAMPLES = 29


class Line(pl.LightningModule):
    def __init__(self, fails_at=None):
        super().__init__()
        self.weight, self.predicted, self.fails_at = torch.nn.Parameter(torch.zeros(3)), [], fails_at

    def training_step(self, rows):
        return (rows[:, :3] @ self.weight - rows[:, 3]).square().mean()

    def predict_step(self, ids, batch_idx):
        if batch_idx == self.fails_at:
            time.sleep(1)  # for the files so far to be written
            raise MemoryError
        self.predicted += ids.tolist()
        return {"square": ids**2, "name": [f"sample {each}" for each in ids.tolist()]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


class SaveThirdStep(pl.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            trainer.save_checkpoint(self.path)


def make_trainer(strategy, **options):
    return pl.Trainer(strategy=strategy, accelerator="cpu", devices=torch.distributed.get_world_size(), **options)


def fit(kind, resume=None, save_in=None):
    """Return the weights after two epochs. The checkpoint is from the first one's third step."""
    pl.seed_everything(0)
    rows = (torch.arange(40 * 4.0) ** 1.5).sin().view(40, 4)
    options = {**QUIET, "max_epochs": 2, "use_distributed_sampler": kind == "exact"}
    if save_in is not None:
        options["callbacks"] = [SaveThirdStep(save_in / f"{kind}.ckpt")]
    own = rows[torch.distributed.get_rank() :: 2]
    loader = DataLoader(rows, 7, shuffle=True) if kind == "exact" else StatefulDataLoader(own, 3)
    module = Line()
    make_trainer(dp.DistPlugStrategy(exact_train=kind == "exact"), **options).fit(module, loader, ckpt_path=resume)
    return module.weight.detach()


def predict(folder, fails_at=None):
    """Return the samples that this rank has run."""
    module, writer = Line(fails_at), dp.WriteOutputs(folder, resume=True, rows_per_file=6)
    trainer = make_trainer("distplug", callbacks=[writer], **QUIET)
    with contextlib.suppress(MemoryError):
        trainer.predict(module, DataLoader(range(SAMPLES), 4), return_predictions=False)
    return module.predicted


if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    for kind in KINDS:
        run_ranks(2, fit, kind, save_in=release)
    resumed = {kind: run_ranks(2, fit, kind, resume=release / f"{kind}.ckpt")[0] for kind in KINDS}
    torch.save(resumed, release / "resumed_weights.pt")
    run_ranks(2, predict, release / "finished")
    run_ranks(2, predict, release / "unfinished", fails_at=2)
