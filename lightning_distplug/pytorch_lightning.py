"""The same names as `lightning_distplug`, for Trainers from `pytorch_lightning`.

Importing this module registers the `"distplug"` strategies there.
"""

import pytorch_lightning as pl
from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry

import lightning_distplug as dp
from lightning_distplug import *  # noqa: F403
from lightning_distplug.strategy.base import StrategyBase
from lightning_distplug.trainer import TrainerBase

__all__ = dp.__all__


class DistPlugStrategy(StrategyBase, DDPStrategy):  # type: ignore[no-redef, misc]
    __doc__ = StrategyBase.__doc__


class DistPlugTrainer(TrainerBase, pl.Trainer):  # type: ignore[no-redef, misc]
    __doc__ = TrainerBase.__doc__


class BatchShuffle(dp.BatchShuffle, pl.Callback):  # type: ignore[no-redef, misc]
    __doc__ = dp.BatchShuffle.__doc__


class GatherOutputs(dp.GatherOutputs, pl.Callback):  # type: ignore[no-redef, misc]
    __doc__ = dp.GatherOutputs.__doc__


class RankLogging(dp.RankLogging, pl.Callback):  # type: ignore[no-redef, misc]
    __doc__ = dp.RankLogging.__doc__


class WriteOutputs(dp.WriteOutputs, pl.Callback):  # type: ignore[no-redef, misc]
    __doc__ = dp.WriteOutputs.__doc__


DistPlugStrategy.register_strategies(StrategyRegistry)
