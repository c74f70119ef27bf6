"""A small language model with tied weights, on a mesh of any shape. Its oracle is the same model on one device."""

import functools
import traceback

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.ranks import QUIET, run_ranks

WORDS, WIDTH = 11, 6
MESHES = {"2x1": (2, 1), "3x1": (3, 1), "1x2": (1, 2), "2x2": (2, 2)}

HAS_FSDP = hasattr(torch.cpu.Stream, "record_event")
needs_fsdp = pytest.mark.skipif(not HAS_FSDP, reason="this torch's FSDP2 needs a GPU")
TESTED_MESHES = [
    pytest.param(name, marks=[needs_fsdp] * (data > 1) + [pytest.mark.exhaustive] * (name in ("2x1", "1x2")))
    for name, (data, _) in MESHES.items()
]


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(x).tanh()))


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head.weight = self.embed.weight

    def encode(self, tokens):
        return functools.reduce(lambda x, block: block(x), self.blocks, self.embed(tokens))

    def forward(self, tokens):
        return self.head(self.encode(tokens))


class LM(pl.LightningModule):
    """It has no `configure_model`."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.net = Net(dropout)

    def forward(self, tokens):
        return self.net(tokens)

    def loss(self, tokens):
        return F.cross_entropy(self(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.loss(batch), batch_size=len(batch))
        self.log("rows", float(len(batch)), reduce_fx="sum")

    def predict_step(self, batch):
        return self(batch)[:, -1]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


class ShardsItself:
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh = self.device_mesh
        if mesh is None or vars(self).setdefault("meshes", []):
            return
        self.meshes.append(mesh)
        for block in self.net.blocks if mesh.size(1) > 1 else ():
            parallelize_module(block, mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        for part in (*self.net.blocks, self.net) if mesh.size(0) > 1 else ():
            fully_shard(part, mesh=mesh["data_parallel"])


class Mesh:
    """A mesh of 2x1 is sharded by the strategy, and the others by the module. `None` is one device, under Lightning."""

    def __init__(self, name=None):
        self.name, (self.data, self.tensor) = name, MESHES.get(name, (1, 1))
        self.ranks = self.data * self.tensor

    @property
    def place(self):
        return dist.get_rank() // self.tensor if self.name else 0

    def model(self, cls=LM, *args):
        return (cls if self.name in (None, "2x1") else type(cls.__name__, (ShardsItself, cls), {}))(*args)

    def trainer(self, ours=(), **options):
        if self.name:
            strategy = dp.DistPlugModelParallelStrategy(self.data, self.tensor, **dict(ours))
            options = {"strategy": strategy, **options}
        return pl.Trainer(accelerator="cpu", devices=self.ranks, num_sanity_val_steps=0, **{**QUIET, **options})


@functools.cache
def _on_mesh(name, cases):
    return run_ranks(Mesh(name).ranks, lambda: {case.__name__: case(Mesh(name)) for case in cases}, deadline=200)


def assert_as_on_one_device(name, cases):
    """Starting ranks costs more than a case, so the cases share theirs."""
    (expected,) = _on_mesh(None, cases)
    for found in _on_mesh(name, cases):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


def texts(count, seed=0):
    return torch.randint(WORDS, (count, 5), generator=torch.Generator().manual_seed(seed))


def loader(count, size, seed=0, **options):
    return DataLoader(texts(count, seed), size, **options)


def weights(model):
    return {name: getattr(each, "full_tensor", each.clone)().detach() for name, each in model.named_parameters()}


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return "".join(traceback.format_exception_only(error))
    return "no error"
