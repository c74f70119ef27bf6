"""What a fetch brings this rank, and what that says of its next one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import lightning.pytorch as pl

from lightning_distplug.compat.training_loops import has_exact_length, has_read_ahead
from lightning_distplug.data.cuts import Pieces
from lightning_distplug.data.streams import samples_in
from lightning_distplug.training.feeding.feed import MORE_BATCHES, NO_BATCH, SOME_BATCH, Offer, Shares
from lightning_distplug.training.feeding.loaders import Loaders


class AgreedFetcher:
    """Lightning's fetcher, with the batches and the end that all ranks agree on."""

    def __init__(self, own: Any, fetch: Callable[[Any], tuple[Any, bool]]) -> None:
        self._own, self._fetch = own, fetch

    def __next__(self) -> tuple[Any, int, int]:
        batch, self.done = self._fetch(self._own)
        return batch, self._own.fetched - 1, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)


class Fetched(NamedTuple):
    offer: Offer
    batch: Any
    pieces: Pieces | None  # if the batch is the first of them
    planned: Shares | None  # if every rank knows what the others have
    forecast: int | None


class Fetching:
    def __init__(self, trainer: pl.Trainer, loaders: Loaders, rank: int) -> None:
        self._trainer, self._loaders, self._rank = trainer, loaders, rank
        self._has_exact_length = self._has_had_none = False

    def after_setup(self) -> None:
        self._has_exact_length = has_exact_length(self._trainer)

    def __call__(self, fetcher: Any) -> Fetched:
        loaders = self._loaders
        if loaders.exact is not None and loaders.is_dealt:
            loaders.exact.before_fetch()
        elif fetcher.length is not None and fetcher.fetched >= fetcher.length < self._trainer.num_training_batches:
            fetcher.done = True  # after a resume, Lightning would start a shorter loader again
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
                samples = sum(pieces.cut.sizes) if planned.samples[self._rank] else 0
        elif batch is not None and not (loaders.ended_with_a_repeat and not has_read_ahead(fetcher)):
            samples = samples_in(batch, self._trainer.train_dataloader)
        self._has_had_none |= fetched and batch is None
        offer = Offer(fetched, batch is not None, samples, is_last)
        return Fetched(offer, batch, pieces, planned, self._forecast(fetcher, is_last))

    def _forecast(self, fetcher: Any, is_last: bool) -> int | None:
        if self._has_had_none or (self._loaders.exact is not None and not self._loaders.is_cut):
            return None
        if is_last:
            return NO_BATCH
        return min(fetcher.length - fetcher.fetched, MORE_BATCHES) if self._has_exact_length else SOME_BATCH
