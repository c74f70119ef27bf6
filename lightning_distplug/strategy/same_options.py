"""Ranks with different options would make different collectives, and hang or train on the wrong samples."""

import re
from collections.abc import Mapping
from contextlib import ExitStack

import lightning.pytorch as pl

from lightning_distplug.collectives.agreement import require_same, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.component import Component, Groups


class SameOptions(Component):
    """Compares the strategy's options between the ranks, before any component acts on them."""

    def __init__(self, trainer: pl.Trainer, groups: Groups, options: Mapping[str, object]) -> None:
        super().__init__(trainer, groups)
        self._options = options

    def start(self, run: ExitStack) -> None:
        # The repr of a function or a plain object has its address, which differs between processes.
        own = {name: re.sub(r" at 0x\w+", "", repr(value)) for name, value in self._options.items()}
        by_rank = share(Channel(self.group), "the start of a run", own)
        for name in own:
            values = {rank: options.get(name, "not an option") for rank, options in enumerate(by_rank)}
            require_same(f"The strategy's {name}", values, "Give every rank the same strategy and options.")
