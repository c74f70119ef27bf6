"""Optimizer state split over the ranks (ZeRO stage 1)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch.optim import LBFGS, Optimizer

from lightning_distplug.optimizations.fit import Fit
from lightning_distplug.optimizations.optimization import Optimization


@dataclass(frozen=True)
class Sharding(Optimization):
    """Give each rank the optimizer state of a share of the tensors, with torch's `ZeroRedundancyOptimizer`."""

    name = "sharding"
    stage = "optimizer"
    after = ("lars", "lamb")
    conflicts: ClassVar[Mapping[str, str]] = {
        "model_averaging_period": "each rank would update its shard from its own gradients, which are never averaged"
    }

    def apply(self, fit: Fit) -> None:
        # Importing torch.distributed.optim takes a while, and is not possible on every platform.
        from lightning_distplug.optimizations.techniques.sharded_optimizer import sharded

        optimizers = list(fit.trainer.optimizers)
        for optimizer in optimizers:
            _require_shardable(optimizer)
        for optimizer in optimizers:
            fit.replace_optimizer(optimizer, sharded(optimizer, fit.exchange.group))


def _require_shardable(optimizer: Optimizer) -> None:
    kind = type(optimizer).__name__
    if isinstance(optimizer, LBFGS):
        raise TypeError(f"sharding: {kind} needs all parameters at once. Use another optimizer, or no sharding.")
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        raise TypeError(f"sharding: {kind} wraps another optimizer. Return the plain one from configure_optimizers.")
    dtypes = {str(each.dtype) for group in optimizer.param_groups for each in group["params"]}
    if not dtypes:
        raise ValueError("sharding: there is nothing to shard. Return an optimizer from configure_optimizers.")
    if len(dtypes) > 1:
        raise TypeError(
            f"sharding takes one dtype to an optimizer, but {kind} has {' and '.join(sorted(dtypes))}. "
            "Cast the module to one dtype, or use an optimizer for each."
        )
