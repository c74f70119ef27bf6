"""The same names as `lightning_distplug`, for Trainers from `pytorch_lightning`.

Importing this module registers the `"distplug"` strategies there.
"""

import pytorch_lightning as pl
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy, StrategyRegistry

import lightning_distplug as dp
from lightning_distplug import *  # noqa: F403
from lightning_distplug.strategy.ddp import DDPMixin
from lightning_distplug.strategy.model_parallel import ModelParallelMixin
from lightning_distplug.trainer import TrainerBase

__all__ = dp.__all__


class DistPlugStrategy(DDPMixin, DDPStrategy):  # type: ignore[no-redef, misc]
    __doc__ = DDPMixin.__doc__


class DistPlugModelParallelStrategy(ModelParallelMixin, ModelParallelStrategy):  # type: ignore[no-redef, misc]
    __doc__ = ModelParallelMixin.__doc__


class DistPlugTrainer(TrainerBase, pl.Trainer):  # type: ignore[no-redef, misc]
    __doc__ = TrainerBase.__doc__


def _rebased(callback: type) -> type:
    """Return the same methods on this namespace's `Callback`. A subclass would make yaml's short names ambiguous."""
    return type(callback.__name__, (pl.Callback,), {**vars(callback), "__module__": __name__})


BatchShuffle = _rebased(dp.BatchShuffle)  # type: ignore[misc, assignment]
GatherLists = _rebased(dp.GatherLists)  # type: ignore[misc, assignment]
GatherOutputs = _rebased(dp.GatherOutputs)  # type: ignore[misc, assignment]
Preemptible = _rebased(dp.Preemptible)  # type: ignore[misc, assignment]
RankLogging = _rebased(dp.RankLogging)  # type: ignore[misc, assignment]
WriteOutputs = _rebased(dp.WriteOutputs)  # type: ignore[misc, assignment]

DistPlugStrategy.register_strategies(StrategyRegistry)
DistPlugModelParallelStrategy.register_strategies(StrategyRegistry)
