"""A small model whose every batch is fixed by its rank and number, so that one process can replay all ranks."""

import contextlib
import copy
import logging
import warnings
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import nn

from lightning_distplug import DistPlugStrategy
from tests.hardware import Hardware

BATCHES = 6  # to an epoch


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1)


def optimizer_for(names):
    return adamw if "lamb" in str(names).lower() else sgd


def batch_for(rank, number, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1000 * rank + number)
    inputs = torch.randn(8, 12, generator=generator, dtype=torch.float64)
    return inputs.to(dtype), (inputs[:, :3] * inputs[:, 3:6]).to(dtype)


def mlp():
    return nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 3))


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.second = nn.Linear(24, 24, bias=False), nn.Linear(24, 24)
        self.norm, self.dropout = nn.BatchNorm1d(24), nn.Dropout(dropout)

    def forward(self, inputs):
        return inputs + self.second(self.dropout(self.norm(self.first(inputs)).tanh()))


def blocks(dropout=0.0):
    return nn.Sequential(nn.Linear(12, 24), Block(dropout), Block(dropout), nn.Linear(24, 3))


class Model(pl.LightningModule):
    def __init__(self, net=mlp, optimizer=sgd, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.net = net()
        self.to(dtype)
        self.make_optimizer = optimizer

    def train_dataloader(self):
        return range(BATCHES)

    def loss(self, rank, number):
        inputs, targets = (each.to(self.device) for each in batch_for(rank, number, self.dtype))
        return nn.functional.mse_loss(self.net(inputs), targets)

    def training_step(self, batch, batch_idx):
        return self.loss(self.global_rank, self.current_epoch * BATCHES + batch_idx)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def trainer_for(optimizations=(), strategy=None, on=None, **flags):
    """`strategy` is a dict of further arguments, or a strategy to use instead of ours. `on` is a `hardware`."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    if not isinstance(strategy, pl.strategies.Strategy):
        strategy = DistPlugStrategy(optimizations=optimizations, **(strategy or {}))
    defaults = {**(on or Hardware()).trainer_args(), "max_epochs": 1}
    return pl.Trainer(strategy=strategy, **{**defaults, "num_sanity_val_steps": 0, **flags})


def fit(model, optimizations=(), strategy=None, ckpt_path=None, **flags):
    trainer_for(optimizations, strategy, **flags).fit(model, ckpt_path=ckpt_path)
    return weights(model)


def stock_fit(model, strategy=None, **flags):
    return fit(model, strategy=pl.strategies.DDPStrategy(**(strategy or {})), **flags)


def weights(model):
    return copy.deepcopy(model.state_dict())


def assert_same(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def distance(first, second):
    return max((first[key] - second[key]).abs().max().item() for key in first)


def assert_ranks_agree(model):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, [each.detach().cpu() for each in model.parameters()])
    for other in everyone:
        assert_same(other, everyone[0], 0)
    assert all(each.isfinite().all() for each in everyone[0])


@contextlib.contextmanager
def caught_warnings():
    """Yield a list that holds the warnings' texts once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught]


@contextlib.contextmanager
def floats_sent():
    """Yield a list of `(dtype, count)` for each float tensor given to an all-reduce or all-gather from Python."""
    sent = []

    def spy(function, position):
        def call(*args, **kwargs):
            if args[position].is_floating_point():
                sent.append((args[position].dtype, args[position].numel()))
            return function(*args, **kwargs)

        return call

    with mock.patch.multiple(dist, all_reduce=spy(dist.all_reduce, 0), all_gather=spy(dist.all_gather, 1)):
        yield sent


ORDER = [
    *("recompute", "compile", "powersgd", "dgc", "localsgd"),
    *("fp16_allreduce", "bf16_allreduce", "lars", "lamb", "sharding"),
]
CONFLICTS = [
    {"powersgd", "dgc"},
    {"powersgd", "localsgd"},
    {"dgc", "localsgd"},
    {"fp16_allreduce", "bf16_allreduce"},
    {"localsgd", "sharding"},
    {"dgc", "lars"},
    {"dgc", "lamb"},
]


def compatible(names):
    return not any(map(set(names).issuperset, CONFLICTS))
