"""Modules as people write them, right and wrong, and a way to check them that starts no new interpreter."""

import functools
import inspect

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_distplug as dp
from lightning_distplug.checking.api import subject_of
from lightning_distplug.checking.examination import examine
from lightning_distplug.checking.job import Settings
from tests.ranks import run_ranks


def checked(model, train=None, val=None, datamodule=None, *, devices="2xcpu", **options):
    """`dp.check`, with a process from the tests' fork server in the place of the fresh one."""
    settings = settings_of(devices, **{name: options.pop(name) for name in Settings.__annotations__ if name in options})
    build = functools.partial(subject_of, model, train, val, datamodule, options)
    return run_ranks(1, examine, build, settings, lambda line: None, backend=None)[0]


def settings_of(devices="2xcpu", **options):
    defaults = {name: inspect.signature(dp.check).parameters[name].default for name in Settings.__annotations__}
    return Settings(**{**defaults, "devices": devices, **options})


def results(report):
    return {row.name: row.result for row in report.rows}


def points(count=200):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(count))
    return TensorDataset(x, x.sum(1, keepdim=True).sin())


class Regression(pl.LightningModule):
    def __init__(self, *layers):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 12), *layers, nn.Tanh(), nn.Linear(12, 1))

    def loss(self, x, y):
        return F.mse_loss(self.net(x), y)

    def training_step(self, batch):
        loss = self.loss(*batch)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        errors = (self.net(batch[0]) - batch[1]).abs().flatten()
        self.log("mae", errors.mean())
        return {"errors": errors, "mean": errors.mean()}

    def train_dataloader(self):
        return DataLoader(points(), 8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(points(150), 16)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def texts(count=60):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randint(1, 20, (int(size),), generator=generator)
        for size in torch.randint(2, 30, (count,), generator=generator)
    ]


def padded(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


class Tokens(pl.LightningModule):
    def __init__(self, counts):
        super().__init__()
        torch.manual_seed(0)
        self.counts, self.net = counts, nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))

    def training_step(self, batch):
        loss = F.cross_entropy(self.net(batch[:, :-1]).transpose(1, 2), batch[:, 1:], ignore_index=0)
        return {"loss": loss, "num_items": batch[:, 1:].count_nonzero()} if self.counts else loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Contrastive(Regression):
    validation_step = pl.LightningModule.validation_step

    def __init__(self, how):
        super().__init__()
        self.how, self.net, self.other = how, nn.Linear(3, 4), nn.Linear(3, 4)

    def loss(self, x, y):
        queries, keys, offset = self.net(x[:, :3]), self.other(x[:, 3:]), 0
        if self.how == "own_gradient":
            everyones, offset = dp.gather(keys, with_offset=True)
            keys = torch.cat([everyones[:offset], keys, everyones[offset + len(x) :]])
        elif self.how != "local":
            keys, offset = dp.gather(keys, sync_grads=True, with_offset=True)
        if self.how == "by_rank":
            offset = self.global_rank * len(x)
        return F.cross_entropy(queries @ keys.T, offset + torch.arange(len(x)))
