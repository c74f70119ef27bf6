"""Validate a loader, and return the samples that were seen."""

import lightning.pytorch as pl
import torch

import lightning_distplug as dp
from tests.evaluation.scoring import make_trainer, warnings_given


class Reader(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.ids = []

    def validation_step(self, batch):
        ids = batch[0] if isinstance(batch, (list, tuple)) else batch if torch.is_tensor(batch) else batch["id"]
        self.ids += ids.tolist()
        self.log("samples", float(len(ids)), reduce_fx="sum", sync_dist=True)


def read(loader, use_distributed_sampler=True, times=1, **options):
    """Return the samples that all ranks saw, sorted, and rank 0's warnings. Each must have counted `times`."""
    model = Reader()
    trainer = make_trainer(dp.DistPlugStrategy(**options), use_distributed_sampler=use_distributed_sampler)
    with warnings_given() as warned:
        (scores,) = trainer.validate(model, loader, verbose=False)
    ids = sorted(dp.gather(model.ids))
    assert scores["samples"] == times * len(set(ids))
    return ids, dp.gather([warned])[0]
