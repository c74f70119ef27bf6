"""The strategy for Trainers from `lightning.pytorch`."""

from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry

from lightning_distplug.strategy.base import StrategyBase


class DistPlugStrategy(StrategyBase, DDPStrategy):
    __doc__ = StrategyBase.__doc__


DistPlugStrategy.register_strategies(StrategyRegistry)
