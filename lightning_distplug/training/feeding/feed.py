"""Fetch this rank's batch for a step, and learn which ranks have one.

Mostly the last step's round has said that every rank has a next batch, and nobody waits. Otherwise the ranks ask each
other here, and a rank without a batch borrows one to stand in on.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import lightning.pytorch as pl

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.payload.tensor_bytes import Bytes
from lightning_distplug.compat.training_loops import has_read_ahead
from lightning_distplug.data.cuts import Pieces
from lightning_distplug.data.random_state import RandomState
from lightning_distplug.data.streams import samples_in
from lightning_distplug.lockstep.lending import lend_pickled, spare
from lightning_distplug.lockstep.rounds import Round
from lightning_distplug.training.feeding.loaders import Loaders
from lightning_distplug.training.pace.stopwatch import COMPUTING, LOADING, WAITING, Stopwatch
from lightning_distplug.training.step import LAST_BATCH, MORE_BATCHES, NO_BATCH, SOME_BATCH, Shares, Step

_START = "the start of a training step"


class AgreedFetcher:
    """Lightning's fetcher, with the batches and the end that all ranks agree on."""

    def __init__(self, own: Any, fetch: Callable[[Any], tuple[Any, bool]]) -> None:
        self._own, self._fetch = own, fetch

    def __next__(self) -> tuple[Any, int, int]:
        batch, self.done = self._fetch(self._own)
        return batch, self._own.fetched - 1, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)


class _Offer(NamedTuple):
    """What one rank brings to a step."""

    fetched: bool  # whether its loader has yielded something, if only `None`
    has_batch: bool
    samples: int  # 0 if its batch is a stand-in's already
    is_last: bool
    borrows: bool = False  # whether it needs another rank's batch


class _Fetched(NamedTuple):
    offer: _Offer
    batch: Any
    pieces: Pieces | None  # of a global batch; `batch` is then the first piece
    planned: Shares | None  # if every rank knows what the others have


class Feed:
    def __init__(self, trainer: pl.Trainer, channel: Channel, loaders: Loaders, stopwatch: Stopwatch) -> None:
        self._trainer, self._channel, self._loaders, self._stopwatch = trainer, channel, loaders, stopwatch
        self._random = RandomState(trainer.strategy.root_device)
        self._yields_none = False  # then this rank can promise no batch
        self._spare: Any = None  # a batch to stand in on, if this rank lacks one after all
        self._borrowed: Bytes | None = None  # kept as a pickle, since a step may change its batch in place
        self._has_seen_collectives = False  # in any rank's `training_step`
        self._unread: Round | None = None  # which ranks have a stream's last batch

    def next_step(self, fetcher: Any, previous: Step) -> tuple[Step, Any]:
        """Return the step's record, and this rank's batch. Raise `StopIteration` if all ranks are out of data."""
        self._stopwatch.switch(WAITING)  # for rank 0 to deal
        offer, batch, pieces, planned = self._fetch(fetcher)
        self._stopwatch.switch(WAITING)
        self._loaders.streams.judge_first_batches()
        got_none = offer.fetched and not offer.has_batch
        self._yields_none |= got_none
        random = self._random.get() if got_none else None
        forecasts = previous.forecasts
        if forecasts is None and previous.outcomes is not None:
            self._has_seen_collectives |= any(each.needs_graphs for each in previous.outcomes)
        if self._borrowed is not None and (offer.has_batch or not self._may_repeat_borrowed(previous)):
            self._borrowed = None
        if forecasts is None or NO_BATCH in forecasts:
            shares, batch = self._ask(offer, batch)
        else:
            shares = self._foreseen(offer, planned, forecasts)
            batch = batch if offer.has_batch or not shares.real_ranks else spare(self._spare)
        forecast = self._forecast(fetcher, offer.is_last)
        self._stopwatch.switch(COMPUTING)
        return Step(shares, offer.samples, forecast, forecasts is None, pieces, random), batch

    def end_step(self) -> None:
        self._loaders.streams.judge_first_batches()  # only now has a step that takes `dataloader_iter` fetched
        if self._unread is not None:
            unread, self._unread = self._unread, None
            unread.notes()

    def _fetch(self, fetcher: Any) -> _Fetched:
        loaders = self._loaders
        if loaders.exact is not None and loaders.is_dealt:
            loaders.exact.before_fetch()
        elif fetcher.length is not None and fetcher.fetched >= fetcher.length < self._trainer.num_training_batches:
            fetcher.done = True  # after a resume, Lightning would start a shorter loader again
        self._stopwatch.switch(LOADING)
        try:
            batch, fetched = next(fetcher)[0], True
        except StopIteration:
            batch, fetched = None, False
        is_last, pieces, planned, samples = fetcher.done or not fetched, None, None, 0
        if loaders.is_cut:
            planned = Shares((), is_last)
            if fetched:
                pieces = loaders.unpack(batch)
                batch, planned = pieces.batches[0], Shares(loaders.samples_by_rank(pieces.cut), is_last)
                samples = sum(pieces.cut.sizes) if planned.samples[self._channel.me] else 0
        elif batch is not None and not (loaders.ended_with_a_repeat and not has_read_ahead(fetcher)):
            samples = samples_in(batch, self._trainer.train_dataloader)
        return _Fetched(_Offer(fetched, batch is not None, samples, is_last), batch, pieces, planned)

    def _may_repeat_borrowed(self, previous: Step) -> bool:
        """Return whether the batch that this rank last borrowed serves again, since nothing depends on its content.

        Collectives need the shapes of this very step. And buffers that count, such as rank 0's BatchNorm statistics,
        would drift towards a batch that is repeated.
        """
        if previous.outcomes is None or self._has_seen_collectives or self._loaders.options.is_sharded:
            return False
        own_buffers_count = self._channel.me == 0 or not getattr(self._trainer.strategy.model, "broadcast_buffers", 0)
        return not own_buffers_count or next(self._trainer.lightning_module.buffers(), None) is None

    def _ask(self, offer: _Offer, batch: Any) -> tuple[Shares, Any]:
        """Wait for every rank's offer. Return the step's shares, and this rank's own or borrowed batch."""
        offer = offer._replace(borrows=not offer.has_batch and self._borrowed is None)
        offers = Round(self._channel, _START, tuple(offer))
        shares = _shares(offers)
        if not shares.real_ranks:
            return shares, None
        if borrowers := [rank for rank, each in enumerate(offers.notes()) if _Offer(*each).borrows]:
            self._borrowed = lend_pickled(self._channel, batch, shares.real_ranks, borrowers) or self._borrowed
        if self._borrowed is not None:
            batch = pickle.loads(self._borrowed)
        self._spare = spare(batch)
        return shares, batch

    def _foreseen(self, offer: _Offer, planned: Shares | None, forecasts: Sequence[int]) -> Shares:
        """Return the step's shares, when the last round has promised a batch on every rank."""
        if planned is not None:
            if not offer.fetched:
                raise StopIteration
            return planned
        shares = Shares([1] * len(forecasts), set(forecasts) == {LAST_BATCH}, is_assumed=True)
        if SOME_BATCH in forecasts:
            # A stream tells only now whether this batch is its last. A rank that has more need not hear the others.
            self._unread = Round(self._channel, _START, tuple(offer))
            if offer.is_last or not offer.has_batch:
                told = _shares(self._unread)
                return shares._replace(is_last=told.is_last) if told.real_ranks else told
        return shares

    def _forecast(self, fetcher: Any, is_last: bool) -> int | None:
        """Return what this rank can promise of its next batch, or `None` if the ranks must ask each other then."""
        if self._yields_none or (self._loaders.exact is not None and not self._loaders.is_cut):
            return None
        if is_last:
            return NO_BATCH
        return min(fetcher.length - fetcher.fetched, MORE_BATCHES) if self._loaders.has_exact_length else SOME_BATCH


def _shares(offers: Round) -> Shares:
    fetched, _, samples, lasts, _ = zip(*offers.notes(), strict=True)
    if not any(fetched):
        raise StopIteration
    return Shares(samples, all(lasts))
