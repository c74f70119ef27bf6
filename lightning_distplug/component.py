"""How a feature plugs into the strategy."""

from collections.abc import Hashable
from contextlib import ExitStack
from typing import NamedTuple

import lightning.pytorch as pl

from lightning_distplug.collectives.group import ALONE, Group, rank, world_size


class Groups(NamedTuple):
    control: Group  # all ranks
    data: Group  # this rank, and one with each other share of the samples
    peers: Group = ALONE  # this rank, and the others with its share. Their numbers follow each other.
    is_sharded: bool = False  # whether every forward pass is a collective

    @property
    def place(self) -> Hashable:
        """A mark that peers share, or `None` if there are none."""
        return None if self.peers is ALONE else ("place", rank(self.data))

    @property
    def first_peers(self) -> range:
        """The ranks that count, which are one for each share of the samples."""
        return range(0, world_size(self.control), world_size(self.peers))


class Component:
    """One feature's part in one run of a Trainer.

    To act at a method of the strategy that `strategy/` forwards, define a method of that name. It gets `proceed`
    ahead of the usual arguments, and calls that to reach the next component and, last, Lightning's own.

    A component keeps getting calls after its run, as for a checkpoint that is saved then, until the next run starts.
    """

    def __init__(self, trainer: pl.Trainer, groups: Groups) -> None:
        self.trainer = trainer
        self.groups = groups
        self.group = groups.control

    def start(self, run: ExitStack) -> None:
        """Act once the process group exists. `run` closes at teardown, or with the exception that ends the run."""
