"""Training at the strategy's methods."""

import lightning.pytorch as pl

from lightning_distplug.collectives.group import Group
from lightning_distplug.component import Component
from lightning_distplug.lockstep.signals import Signals


class Training(Component):
    def __init__(self, trainer: pl.Trainer, group: Group, signals: Signals, exact: bool) -> None:
        super().__init__(trainer, group)
