"""A run of one step that logs."""

import io
import logging

import lightning.pytorch as pl
from lightning.pytorch.demos.boring_classes import BoringModel

from tests.ranks import QUIET

log = logging.getLogger("app.model")


class Acts(BoringModel):
    """Calls `action(rank)` in its one training step, and in its one test step."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def training_step(self, batch, batch_idx):
        self.action(self.global_rank)
        return super().training_step(batch, batch_idx)

    def test_step(self, batch, batch_idx):
        self.action(self.global_rank)


def make_trainer(callbacks, devices=2, strategy="ddp", **flags):
    limits = {"max_steps": 1, "limit_val_batches": 0, "limit_test_batches": 1}
    return pl.Trainer(
        accelerator="cpu", devices=devices, strategy=strategy, callbacks=callbacks, **limits, **flags, **QUIET
    )


def listen(name="app"):
    stream = io.StringIO()
    logging.getLogger(name).addHandler(logging.StreamHandler(stream))
    logging.getLogger(name).setLevel(logging.INFO)
    return stream


def info_and_error(rank):
    log.info("step")
    log.error("bad %s", "batch")
