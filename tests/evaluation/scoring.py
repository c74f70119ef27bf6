"""A module that scores its data in every usual way, and the one-process run to compare ranks with."""

import warnings
from contextlib import contextmanager

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from tests.ranks import QUIET, run_ranks


class Samples(Dataset):
    def __init__(self, count, first=0):
        self.ids = range(first, first + count)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        number = self.ids[index]
        return {"id": number, "score": torch.tensor(number * 0.37 % 1), "label": int(number * 7 % 5 < 2)}


class Stream(IterableDataset):
    """Shards itself into runs of the given sizes; one process sees all of them."""

    def __init__(self, *sizes):
        self.sizes = sizes

    def __iter__(self):
        if not dist.is_initialized():
            return iter(Samples(sum(self.sizes)))
        return iter(Samples(self.sizes[dist.get_rank()], first=sum(self.sizes[: dist.get_rank()])))


def loader(count, batch_size=4, **options):
    return DataLoader(Samples(count), batch_size, **options)


class Scorer(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.batches = []
        self.accuracy = torch.nn.ModuleList(tm.Accuracy("binary") for _ in range(3))
        self.auroc = torch.nn.ModuleList(tm.AUROC("binary") for _ in range(3))

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.batches.append((dataloader_idx, batch["id"].tolist()))
        score = batch["score"]
        self.log("one", 1.0, sync_dist=True)
        self.log("mean", score.mean(), sync_dist=True, on_step=True, on_epoch=True)
        self.log("default", score.mean())
        for name in ("sum", "max", "min"):
            self.log(name, getattr(score, name)(), sync_dist=True, reduce_fx=name)
        for number in {0, 5} & set(batch["id"].tolist()):
            self.log(f"saw {number}", float(number), sync_dist=True, on_step=True, on_epoch=True)
        for name in ("accuracy", "auroc"):
            metric = getattr(self, name)[dataloader_idx]
            metric.update(score, batch["label"].int())
            self.log(name, metric)

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        self.batches.append((dataloader_idx, batch["id"].tolist()))
        return batch["id"]


def make_trainer(strategy="distplug", **options):
    """A trainer on all ranks, or a stock one on one device outside them."""
    options = {**QUIET, "accelerator": "cpu", **options}
    if not dist.is_initialized():
        return pl.Trainer(devices=1, **options)
    return pl.Trainer(devices=dist.get_world_size(), strategy=strategy, **options)


@contextmanager
def warnings_given():
    """Yield a list that holds our warnings' texts once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if "lightning_distplug" in each.filename]


def numbers(metrics):
    return {name: float(value) for name, value in metrics.items()}


def evaluate(loaders, stage="validate", module=Scorer, **options):
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    model, trainer = module(), make_trainer(**options)
    if stage == "predict":
        trainer.predict(model, loaders())
        return {"returned": [], "metrics": {}, "batches": model.batches}
    returned = getattr(trainer, stage)(model, loaders(), verbose=False)
    return {
        "returned": returned,
        "metrics": numbers(trainer.callback_metrics),
        "batches": getattr(model, "batches", []),
    }


def seen(runs):
    """Every loader's samples, in the order of ranks and steps."""
    pairs = [(index, number) for run in runs for index, ids in run["batches"] for number in ids]
    return sorted(pairs, key=lambda pair: pair[0])


def assert_exact(runs, oracle, order=sorted):
    assert order(seen(runs)) == order(seen([oracle]))
    for run in runs:
        assert run["metrics"] == pytest.approx(oracle["metrics"], abs=1e-5, nan_ok=True)
        assert run["returned"] == [pytest.approx(each, abs=1e-5, nan_ok=True) for each in oracle["returned"]]


def compare(world_size, loaders, *args, order=sorted, **options):
    """Check that all ranks get one device's numbers and together see its samples."""
    runs, oracle = run_ranks(world_size, evaluate, loaders, *args, **options), evaluate(loaders, *args, **options)
    assert oracle["metrics"] or oracle["batches"]
    assert_exact(runs, oracle, order)
    return runs


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.sanity_steps, self.history = 0, []

    def training_step(self, batch):
        return (self.net(batch["score"][:, None])[:, 0] - batch["label"]).square().mean()

    def validation_step(self, batch):
        self.sanity_steps += self.trainer.sanity_checking
        self.log("loss", self.training_step(batch), sync_dist=True, prog_bar=True)

    def on_validation_end(self):
        rate = self.trainer.optimizers[0].param_groups[0]["lr"] if self.trainer.optimizers else None
        self.history.append((self.trainer.callback_metrics["loss"].item(), rate))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "loss"}}
