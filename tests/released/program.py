"""A program written against 0.1.1. `python -m tests.released.program FOLDER` stores what a release makes of it."""

import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_distplug as dp
from lightning_distplug.optimizations import DGC, LocalSGD, PowerSGD
from tests.ranks import QUIET, run_ranks

PLANS = {
    "plain": [],
    "dgc": [DGC(0.5, warmup_steps=0)],
    "powersgd": [PowerSGD(rank=1)],
    "localsgd": [LocalSGD(period=3)],
    "sharded_lars": ["sharding", "lars"],
}


class Shuffled(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(12, 12, bias=False), nn.BatchNorm1d(12), nn.Tanh())
        self.head = nn.Linear(12, 1)

    def training_step(self, batch):
        return (self.head(self.encoder(batch[0])) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


def fit(plan, epochs, resume=None, save=None):
    """Return the weights. Without `resume`, they start from a fixed seed; with it, from another."""
    pl.seed_everything(0 if resume is None else 1)
    rows = (torch.arange(32 * 13.0) ** 1.5).sin().view(32, 13)
    own = rows[torch.distributed.get_rank() :: 2]
    loader = DataLoader(TensorDataset(own[:, :12], own[:, 12:]), 4)
    trainer = pl.Trainer(
        strategy=dp.DistPlugStrategy(optimizations=PLANS[plan]),
        callbacks=[dp.BatchShuffle("encoder")],
        accelerator="cpu",
        devices=2,
        max_epochs=epochs,
        use_distributed_sampler=False,
        **QUIET,
    )
    module = Shuffled()
    trainer.fit(module, loader, ckpt_path=resume)
    if save is not None:
        trainer.save_checkpoint(save)
    return {name: weight.detach() for name, weight in module.named_parameters()}


if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    release.mkdir(exist_ok=True)
    for name in PLANS:
        run_ranks(2, fit, name, 1, save=release / f"{name}.ckpt")
    resumed = {name: run_ranks(2, fit, name, 2, resume=release / f"{name}.ckpt")[0] for name in PLANS}
    torch.save(resumed, release / "resumed_weights.pt")
