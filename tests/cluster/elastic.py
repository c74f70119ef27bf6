"""A job for `torchrun --max-restarts`. Rank 1 raises before its first step, and in the next start it is killed."""

import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.ranks import QUIET
from tests.training.support import ROWS, Model, weights


class Failing(Model):
    def fails_in(self, start):
        return self.global_rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == str(start)

    def configure_model(self):
        if self.fails_in(0):
            raise OSError("the disk is on fire")

    def on_train_start(self):
        self.print(f"start {os.getenv('TORCHELASTIC_RESTART_COUNT')} from step {self.global_step}", flush=True)

    def on_train_batch_start(self, *_):
        if self.fails_in(1) and self.global_step == 4:
            os.kill(os.getpid(), signal.SIGKILL)


def fit(devices):
    pl.seed_everything(0)
    saver = ModelCheckpoint(".", "last", every_n_train_steps=3, enable_version_counter=False)
    options = {**QUIET, "enable_checkpointing": True, "callbacks": [saver], "max_epochs": 2}
    trainer = pl.Trainer(strategy=dp.DistPlugStrategy(exact_train=True), accelerator="cpu", devices=devices, **options)
    loaders = DataLoader(ROWS[:40], 7, shuffle=True), DataLoader(ROWS[40:45], 2)
    trainer.fit(model := Failing(), *loaders, ckpt_path="last.ckpt" if Path("last.ckpt").exists() else None)
    return weights(model)


def forget_gloos_addresses():
    """The agent's store keeps them, and torch's own start may then call a dead rank. Our keys stay."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    done = f"forgotten/{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    if os.environ["RANK"] == "0":
        for key in store.list_keys():
            if "cpu" in key and "distplug" not in key:
                store.delete_key(key)
        store.set(done, "")
    store.wait([done])


if __name__ == "__main__":
    forget_gloos_addresses()
    torch.save(fit(2), f"weights{os.environ['RANK']}.pt")
