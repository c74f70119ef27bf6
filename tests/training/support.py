"""A small model, data of any length on each rank, and plain torch as the oracle."""

import itertools
import logging
from contextlib import contextmanager

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.ranks import QUIET

ROWS = torch.randn(200, 5, generator=torch.Generator().manual_seed(0))
ROWS[:, 4] = torch.arange(200)  # three inputs, the target and the row's number


def make_net(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 1))


def loss_of(net, batch):
    return (net(batch[:, :3])[:, 0] - batch[:, 3]).square().mean()


def make_optimizer(parameters):
    optimizer = torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.01)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def numbers(batch):
    return [int(each) for each in batch[:, 4].tolist()]


class Model(pl.LightningModule):
    """Skips a batch that has a row in `bad`."""

    def __init__(self, *middle, bad=()):
        super().__init__()
        self.net, self.bad, self.validated_at = make_net(*middle), set(bad), []

    def is_bad(self, batch):
        return self.bad and self.bad & set(numbers(batch))

    def training_step(self, batch):
        return None if self.is_bad(batch) else loss_of(self.net, batch)

    def validation_step(self, batch):
        self.log("val", loss_of(self.net, batch), sync_dist=True)

    def on_validation_end(self):
        self.validated_at.append(self.global_step)

    def configure_optimizers(self):
        optimizer, scheduler = make_optimizer(self.parameters())
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Model):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def training_step(self, batch):
        if self.is_bad(batch):
            return
        self.optimizers().zero_grad()
        self.manual_backward(loss_of(self.net, batch))
        self.optimizers().step()
        self.lr_schedulers().step()


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def shards(sizes):
    return ROWS[: sum(sizes)].split(sizes)


def own_loader(sizes, stream=False):
    rows = shards(sizes)[dist.get_rank()]
    return DataLoader(Stream(rows) if stream else rows, 4)


def steps_of(sizes, bad=()):
    """Return the batches that count in each step."""
    steps = itertools.zip_longest(*(shard.split(4) if len(shard) else [] for shard in shards(sizes)))
    return [[each for each in step if each is not None and not set(bad) & set(numbers(each))] for step in steps]


def by_hand(sizes, epochs=2, accumulate=1, bad=(), clip=None, net=None, loss=None):
    """Return the weights after plain steps on the mean gradient over each step's batches."""
    net = net or make_net()
    optimizer, scheduler = make_optimizer(net.parameters())
    steps = steps_of(sizes, bad)
    for start in [*range(0, len(steps), accumulate)] * epochs:
        window = [step for step in steps[start : start + accumulate] if step]
        optimizer.zero_grad()
        if window:
            losses = [loss(net, window[0])] if loss else [loss_of(net, each) for step in window for each in step]
            (torch.stack(losses).mean() * len(window) / accumulate).backward()  # a short window weighs less
        if clip:
            nn.utils.clip_grad_norm_(net.parameters(), clip)
        optimizer.step()
        scheduler.step()
    return net.state_dict()


def weights(model):
    return {name: each.detach().cpu() for name, each in model.net.state_dict().items()}


def make_trainer(strategy="distplug", lightning=pl, **options):
    defaults = {"accelerator": "cpu", "devices": dist.get_world_size(), "num_sanity_val_steps": 0, "max_epochs": 2}
    callbacks = options.get("callbacks") or []
    callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
    defaults["enable_checkpointing"] = any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks)
    return lightning.Trainer(strategy=strategy, **{**QUIET, **defaults, **options})


OWN_DATA = {"use_distributed_sampler": False, "num_sanity_val_steps": 0, "max_epochs": 2}


class Recorder(pl.loggers.Logger):
    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.rows, self.steps = [], []

    def log_metrics(self, metrics, step):
        self.steps.append(step)
        self.rows.append(metrics)

    def log_hyperparams(self, *args):
        pass

    def column(self, name):
        return [row[name] for row in self.rows if name in row]


@contextmanager
def info_lines():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("lightning.pytorch")
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
