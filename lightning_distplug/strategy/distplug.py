"""The strategy for Trainers from `lightning.pytorch`."""

from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry

from lightning_distplug.strategy.ddp import DDPMixin


class DistPlugStrategy(DDPMixin, DDPStrategy):
    __doc__ = DDPMixin.__doc__


DistPlugStrategy.register_strategies(StrategyRegistry)
