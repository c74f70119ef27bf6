"""The stall report at the strategy's methods."""

import lightning.pytorch as pl

from lightning_distplug.collectives.group import Group
from lightning_distplug.component import Component


class StallReport(Component):
    def __init__(self, trainer: pl.Trainer, group: Group, stall_after: float) -> None:
        super().__init__(trainer, group)
