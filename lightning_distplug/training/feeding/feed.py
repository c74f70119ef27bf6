"""Who has a batch in a step. Mostly the last step's round has said so; a rank that has none gets a stand-in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.lockstep.lending import lend, spare
from lightning_distplug.lockstep.rounds import Round

# What a rank foresees of the next step.
NO_BATCH, LAST_BATCH, MORE_BATCHES, SOME_BATCH = range(4)

_START = "the start of a training step"


class Offer(NamedTuple):
    """What one rank brings to a step."""

    fetched: bool  # its loader has yielded something, if only `None`
    has_batch: bool
    samples: int  # 0 if its batch is a stand-in already
    is_last: bool


class Shares(NamedTuple):
    """One step of all ranks."""

    samples: Sequence[int]  # by rank; 0 for one that stands in
    is_last: bool
    is_assumed: bool = False  # then every rank is taken to have one sample

    @property
    def real_ranks(self) -> list[int]:
        return [rank for rank, count in enumerate(self.samples) if count]

    @property
    def is_even(self) -> bool:
        return not self.is_assumed and len(set(self.samples)) == 1


class Feed:
    """
    Attributes:
        forecasts: Each rank's for the coming step, or `None` if the ranks must ask each other.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.forecasts: Sequence[int] | None = None
        self._spare: Any = None
        self._unread: Round | None = None

    def start_step(self, offer: Offer, batch: Any, planned: Shares | None) -> tuple[Shares, Any]:
        """Return the step, and this rank's batch for it. Raise `StopIteration` if all ranks are out of data."""
        forecasts, self.forecasts = self.forecasts, None
        if forecasts is None or NO_BATCH in forecasts:
            return self._asked(offer, batch)
        shares = planned or Shares([1] * len(forecasts), set(forecasts) == {LAST_BATCH}, is_assumed=True)
        if planned is None and SOME_BATCH in forecasts:
            # A stream tells only now whether this batch is its last. A rank that has more need not hear the others.
            self._unread = Round(self._channel, _START, tuple(offer))
            if offer.is_last or not offer.has_batch:
                told = _shares(self._unread)
                shares = shares._replace(is_last=told.is_last) if told.real_ranks else told
        elif planned is not None and not offer.fetched:
            raise StopIteration
        return shares, batch if offer.has_batch or not shares.real_ranks else spare(self._spare)

    def end_step(self) -> None:
        if self._unread is not None:
            unread, self._unread = self._unread, None
            unread.notes()

    def _asked(self, offer: Offer, batch: Any) -> tuple[Shares, Any]:
        offers = Round(self._channel, _START, tuple(offer))
        shares = _shares(offers)
        if not shares.real_ranks:
            return shares, None
        if borrowers := [rank for rank, each in enumerate(offers.notes()) if not Offer(*each).has_batch]:
            batch = lend(self._channel, batch, shares.real_ranks, borrowers)
        self._spare = spare(batch)
        return shares, batch


def _shares(offers: Round) -> Shares:
    fetched, _, samples, lasts = zip(*offers.notes(), strict=True)
    if not any(fetched):
        raise StopIteration
    return Shares(samples, all(lasts))
