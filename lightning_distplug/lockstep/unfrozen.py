"""Whether any rank has unfrozen a parameter that DDP does not average. Each synced backward pass must know."""

from collections.abc import Callable, Sequence

import lightning.pytorch as pl

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.component import Component, Groups
from lightning_distplug.lockstep.rounds import Round


class Unfrozen(Component):
    """The optimisations ask this question, and training carries the answers as a `Rider` of the step's round.

    Attributes:
        on_this_rank: Gives this rank's answer.
        in_open_round: If a round is under way, it returns what waits for each rank's answer in it.
    """

    def __init__(self, trainer: pl.Trainer, groups: Groups) -> None:
        super().__init__(trainer, groups)
        self.on_this_rank: Callable[[], bool] = lambda: False
        self.in_open_round: Callable[[], Callable[[], list[bool]] | None] = lambda: None

    def ask(self, channel: Channel) -> Callable[[], list[bool]]:
        """Return what waits for each rank's answer. Without an open round, as in manual optimisation, send one."""
        return self.in_open_round() or Round(channel, "unfrozen parameters", self.on_this_rank()).notes

    def note(self) -> bool:
        return self.on_this_rank()

    def hear(self, notes: Sequence[bool]) -> None:
        """The backward pass has read them by now."""
