"""The model, the data and the variants that the optimisations benchmark compares."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.utils.checkpoint import checkpoint

from lightning_distplug import DistPlugStrategy
from lightning_distplug.optimizations import LocalSGD, PowerSGD

TRAIN_ROWS = 1280  # of 1797; the rest are held out
BATCH = 40  # to a rank
STEPS = 16  # to an epoch: one pass over the data on two ranks


class Block(nn.Module):
    """A transformer's feed-forward block."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(256), nn.Linear(256, 1024), nn.Linear(1024, 256)

    def forward(self, inputs):
        return inputs + self.down(nn.functional.gelu(self.up(self.norm(inputs))))


class Network(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.embed, self.blocks = nn.Linear(64, 256), nn.ModuleList(Block() for _ in range(6))
        self.norm, self.head = nn.LayerNorm(256), nn.Linear(256, 10)
        self.recompute = recompute

    def forward(self, inputs):
        hidden = self.embed(inputs)
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False) if self.recompute else block(hidden)
        return self.head(self.norm(hidden))


def sharded_sgd(parameters):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.01, momentum=0.9)


class HookedDDP(DDPStrategy):
    """Stock Lightning, except that it registers the hook on CPU too."""

    def _register_ddp_hooks(self):
        hook = self._ddp_comm_hook
        self.model.register_comm_hook(self._ddp_comm_state, lambda state, bucket: hook(state, bucket))


def torch_powersgd():
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=PowerSGD().rank, start_powerSGD_iter=2)
    # With more than one bucket this hook aborts on gloo.
    return HookedDDP(ddp_comm_hook=powerSGD_hook.powerSGD_hook, ddp_comm_state=state, bucket_cap_mb=1000)


def torch_localsgd():
    alone, _ = dist.new_subgroups(1)
    state = post_localSGD_hook.PostLocalSGDState(None, alone, 0, post_local_gradient_allreduce=False)
    hook, period = post_localSGD_hook.post_localSGD_hook, LocalSGD().period
    return HookedDDP(ddp_comm_hook=hook, ddp_comm_state=state, model_averaging_period=period)


@dataclass
class Variant:
    strategy: Callable = DDPStrategy
    optimizer: Callable = field(default=partial(torch.optim.SGD, lr=0.01, momentum=0.9))
    recompute: bool = False
    compile: bool = False


def ours(name, **settings):
    return Variant(partial(DistPlugStrategy, optimizations=name), **settings)


STOCK = "stock DDP"
OURS = {
    **{name: ours(name) for name in ("recompute", "compile", "fp16_allreduce", "bf16_allreduce")},
    **{name: ours(name) for name in ("powersgd", "dgc", "localsgd", "sharding")},
    "lars": ours("lars", optimizer=partial(torch.optim.SGD, lr=2.0, momentum=0.9)),
    "lamb": ours("lamb", optimizer=partial(torch.optim.AdamW, lr=0.01)),
}
BY_HAND = {
    "recompute": Variant(recompute=True),
    "compile": Variant(compile=True),
    "fp16_allreduce": Variant(partial(HookedDDP, ddp_comm_hook=default_hooks.fp16_compress_hook)),
    "bf16_allreduce": Variant(partial(HookedDDP, ddp_comm_hook=default_hooks.bf16_compress_hook)),
    "powersgd": Variant(torch_powersgd),
    "localsgd": Variant(torch_localsgd),
    "sharding": Variant(optimizer=sharded_sgd),
}
VARIANTS = {
    STOCK: Variant(),
    **OURS,
    **{f"{name} by hand": each for name, each in BY_HAND.items()},
    **{f"{name} alone": Variant(partial(OURS[name].strategy, uneven_train=False)) for name in BY_HAND},
}


def load_data():
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return pixels[order].float() / 8 - 1, labels[order]


class Digits(pl.LightningModule):
    def __init__(self, variant, data, batch=BATCH, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.net = Network(variant.recompute)
        if variant.compile:
            self.net.compile()
        self.variant, (self.pixels, self.labels), self.batch, self.seed = variant, data, batch, seed

    def train_dataloader(self):
        return range(STEPS)

    def training_step(self, _, batch_idx):
        generator = torch.Generator().manual_seed(1000 * self.seed + self.current_epoch)
        first = (batch_idx * self.trainer.world_size + self.global_rank) * self.batch
        rows = torch.randperm(TRAIN_ROWS, generator=generator)[torch.arange(first, first + self.batch) % TRAIN_ROWS]
        logits = self.net(self.pixels[rows].to(self.device))
        return nn.functional.cross_entropy(logits, self.labels[rows].to(self.device))

    def configure_optimizers(self):
        optimizer, total = self.variant.optimizer(self.parameters()), self.trainer.max_epochs * STEPS

        def warm_cosine(step):
            return min(1, (step + 1) / STEPS) * (1 + math.cos(math.pi * step / total)) / 2

        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, warm_cosine), "interval": "step"}
        ]

    @torch.no_grad()
    def accuracy(self):
        guesses = self.net.forward(self.pixels[TRAIN_ROWS:]).argmax(1)
        return 100 * (guesses == self.labels[TRAIN_ROWS:]).float().mean().item()


def build_trainer(variant, hardware, **flags):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    return pl.Trainer(strategy=variant.strategy(), barebones=True, **hardware, **flags)
