"""Loaders fork their workers right after our messages. A thread that enters Python just then can freeze the worker."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.ranks import QUIET, run_ranks


def entries_into_python():
    """Python numbers its thread states, and a foreign thread gets a new one each time."""
    current = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
    number = ctypes.PYFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p)(("PyThreadState_GetID", ctypes.pythonapi))
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: number(current())).result()


def test_gloos_threads_stay_out_of_python_after_our_messages():
    def check():
        dp.gather(None)  # connects
        before = entries_into_python()
        for _ in range(300):
            dp.gather(torch.ones(100_000))
        return entries_into_python() - before - 1

    assert run_ranks(2, check) == [0, 0]


class Normalised(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.BatchNorm1d(2)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


@pytest.mark.slow
def test_many_epochs_with_loader_workers_end():
    def check():
        loaders = [DataLoader(torch.randn(8, 2), 4, num_workers=1, timeout=20) for _ in range(2)]
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="distplug", max_epochs=50, **QUIET)
        trainer.fit(Normalised(), *loaders)
        return trainer.global_step

    assert run_ranks(2, check, deadline=180) == [50, 50]
