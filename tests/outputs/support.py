import os
import signal
import time
from pathlib import Path

import lightning.pytorch as pl
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import lightning_distplug as dp
from tests.ranks import QUIET


class Steps(pl.LightningModule):
    """Returns `function(ids)`, and notes the samples that it has computed."""

    def __init__(self, function):
        super().__init__()
        self.function, self.computed = function, []
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def predict_step(self, ids, batch_idx, dataloader_idx=0):
        self.computed += torch.as_tensor(ids).reshape(-1).tolist()
        return self.function(ids)

    validation_step = test_step = predict_step

    def training_step(self, ids):
        return self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


class Counting(IterableDataset):
    def __init__(self, *bounds):
        self.numbers = range(*bounds)

    def __iter__(self):
        return iter(self.numbers)


def numbers(count, batch_size=4, **options):
    return DataLoader(range(count), batch_size, **options)


def embed(ids):
    return {"vector": ids[:, None] * torch.ones(3, device=ids.device), "name": [f"nº {each}" for each in ids.tolist()]}


def embedded(count):
    return embed(torch.arange(count))


def trainer_with(callbacks, strategy="distplug", **options):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    options = {**QUIET, "accelerator": "cpu", "devices": ranks, **options}
    return pl.Trainer(strategy=strategy if ranks > 1 else "auto", callbacks=callbacks, **options)


def run(callbacks, function, data, strategy="distplug", stage="predict", **options):
    """Return the samples that this rank computed."""
    model, quiet = Steps(function), {"return_predictions" if stage == "predict" else "verbose": False}
    getattr(trainer_with(callbacks, strategy, **options), stage)(model, data, **quiet)
    return model.computed


def write(folder, function, data, strategy="distplug", stage="predict", trainer=None, **options):
    return run([dp.WriteOutputs(folder, [stage], **options)], function, data, strategy, stage, **trainer or {})


def on_disk(folder):
    """The sample numbers in the folder's files, sorted, with any repeats."""
    return sorted(each for path in Path(folder).rglob("*.parquet") for each in pq.read_table(path)["index"].to_pylist())


def kill_once_written(folder, samples):
    while len(on_disk(folder)) < samples:
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)
