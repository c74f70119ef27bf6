"""The strategies for Trainers from `lightning.pytorch`."""

from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, StrategyRegistry

from lightning_distplug.strategy.ddp import DDPMixin
from lightning_distplug.strategy.model_parallel import ModelParallelMixin


class DistPlugStrategy(DDPMixin, DDPStrategy):
    __doc__ = DDPMixin.__doc__


class DistPlugModelParallelStrategy(ModelParallelMixin, ModelParallelStrategy):
    __doc__ = ModelParallelMixin.__doc__


DistPlugStrategy.register_strategies(StrategyRegistry)
DistPlugModelParallelStrategy.register_strategies(StrategyRegistry)
