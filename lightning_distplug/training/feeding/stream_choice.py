"""Choose whether a training stream is split between the ranks. It never is unless the user has asked for that.

Equal first batches only suggest that every rank reads the whole stream: the module may take its own rows of each batch
later. So without a word from the user, they stop the fit with a question.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader

from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.loaders import is_indexed, with_attributes
from lightning_distplug.data.random_state import PrivateState, RandomState
from lightning_distplug.data.streams import starts_alike
from lightning_distplug.training.feeding.global_batches import GlobalBatchFeed
from lightning_distplug.training.feeding.passes import BasePass, LoaderPass
from lightning_distplug.training.feeding.split_streams import CuttingCollate, SplitPass, mark_of
from lightning_distplug.training.options import TrainingOptions


class _WatchedPass(BasePass):
    """Yields the batches of `whole` as they are, and notes what the first one was."""

    def __init__(self, whole: LoaderPass) -> None:
        self.whole = whole
        self.first_mark: Hashable = None
        self._has_started = False

    def __len__(self) -> int:
        return len(self.whole)

    def batches(self) -> Iterator[Any]:
        return map(self._noted, iter(self.whole))

    def _noted(self, batch: Any) -> Any:
        if not self._has_started:
            self._has_started, self.first_mark = True, None if batch is None else mark_of(batch)
        return batch


class _ProvisionalPass(SplitPass):
    """Holds the place of a cut stream that must not be read yet. Its batches are those of the pass that is chosen."""

    def __init__(self, whole: LoaderPass, private: PrivateState, chosen: Callable[[], BasePass]) -> None:
        super().__init__(whole, private, rank=0, ranks=1)
        self._chosen = chosen

    def batches(self) -> Iterator[Any]:
        yield from self._chosen()


class StreamChoice:
    """Makes a pass for each training loader, where the batches are not dealt by their indices.

    Attributes:
        collate: What cuts the batches of the only stream, if they are cut.
        is_provisional: Whether the passes must be made again once the epoch's start hooks have run.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        channel: Channel,
        data: Channel,
        options: TrainingOptions,
        exact: GlobalBatchFeed | None,
    ) -> None:
        self._trainer, self._channel, self._data = trainer, channel, data
        self._shard_streams, self._exact_resume, self._exact = options.shard_streams, options.exact_resume, exact
        self.collate: CuttingCollate | None = None
        self.is_provisional = False
        self._private: dict[int, PrivateState] = {}  # by the loader's place; a reloaded stream goes on with its state
        self._split_by_checkpoint: set[int] = set()
        self._unjudged: list[_WatchedPass] = []
        self._passes: list[Any] = []

    def forget_passes(self) -> None:
        self.collate, self.is_provisional, self._unjudged = None, False, []

    def passes_for(self, loaders: list[Any], known_splits: Sequence[bool] | None, may_wait: bool) -> list[Any]:
        """All ranks call this.

        Args:
            loaders: The user's.
            known_splits: In a resume, which of them the checkpoint's run split. The others are judged anew, since
                that run may have had other loaders.
            may_wait: Whether the passes may be provisional.
        """
        if self._shard_streams is False or not (self._data.peers or self._exact):
            return [self._whole(each) for each in loaders]
        own_kinds = [(is_indexed(each), isinstance(each, DataLoader)) for each in loaders]
        own = own_kinds, all(map(_starts_late, loaders))
        kinds, start_late = zip(*share(self._channel, "the training loaders", own), strict=True)
        if any(each != kinds[0] for each in kinds):
            return [self._whole(each) for each in loaders]
        may_cut = self._exact is not None and len(loaders) == 1
        may_wait &= all(start_late)
        known = dict(enumerate(known_splits)) if known_splits and len(known_splits) == len(loaders) else {}
        self._passes = [
            self._pass_for(at, each, known.get(at, False), may_cut, may_wait) for at, each in enumerate(loaders)
        ]
        return self._passes

    def judge_first_batches(self) -> None:
        """Stop with a question if an unsplit stream has started alike on all ranks. They call this after a fetch."""
        while self._unjudged:
            if starts_alike(self._data, [self._unjudged.pop().first_mark]):
                raise CollectiveError(
                    f"All {self._data.size} ranks got the same first batch from the training stream, so each seems to "
                    "read the whole stream, and would train on every sample. Say what you mean: "
                    "`DistPlugStrategy(shard_streams=True)` splits the stream between the ranks. "
                    "`DistPlugStrategy(shard_streams=False)` keeps it as it is, as stock DDP does, which is right if "
                    "your module takes its own share of each batch."
                )

    def _pass_for(self, place: int, loader: Any, was_split: bool, may_cut: bool, may_wait: bool) -> Any:
        if is_indexed(loader):
            return self._whole(loader)
        # With `exact_train`, the user has declared that this loader's batch is the global batch.
        is_cut = may_cut and isinstance(loader, DataLoader) and loader.batch_size is not None
        is_asked = bool(self._shard_streams) or is_cut or place in self._split_by_checkpoint
        if was_split and not is_asked:
            self._split_by_checkpoint.add(place)
            rank_zero_warn(
                "The checkpoint's run split the training stream between the ranks, so this run does too. Set "
                "`DistPlugStrategy(shard_streams=True)`, which a run that starts afresh needs."
            )
        if was_split or is_asked:
            return self._split(place, loader, is_cut, must_look=not was_split, may_wait=may_wait and is_cut)
        if isinstance(loader, DataLoader) and self._data.peers:
            self._unjudged.append(_WatchedPass(self._whole(loader)))
            return self._unjudged[-1]
        return self._whole(loader)

    def _split(self, place: int, loader: Any, is_cut: bool, must_look: bool, may_wait: bool) -> Any:
        """Return a pass that splits the stream, unless the stream turns out to differ between the ranks already."""
        collate = self._cutting_collate(loader) if is_cut else None
        whole = self._whole(loader if collate is None else with_attributes(loader, collate_fn=collate))
        if must_look and may_wait:
            self.is_provisional = True
        elif must_look and not self._starts_alike(whole, self._private.get(place)):
            if self._shard_streams:
                rank_zero_warn(
                    "shard_streams=True leaves the training stream as it is, because it starts differently on "
                    "each rank, or its batches cannot be compared. That is right if it shards itself. If it is only "
                    "shuffled or augmented, each rank trains on all of it: give it the same seed on every rank."
                )
            if collate is not None and not whole.replace_first(collate.turn_off()):
                return self._whole(loader)  # its workers have cut the batches that they read ahead
            return whole
        self.collate = collate
        private = self._private.setdefault(place, PrivateState(RandomState()))
        rank, ranks = (0, 1) if is_cut else (self._data.me, self._data.size)
        if self.is_provisional:
            return _ProvisionalPass(whole, private, lambda: self._passes[place])
        return SplitPass(whole, private, rank, ranks)

    def _starts_alike(self, whole: LoaderPass, private: PrivateState | None) -> bool:
        """A stream with no batch to compare is taken at the user's word. Its batches are compared as they come."""
        length = sized_len(whole)
        try:
            with nullcontext() if private is None else private.in_use():
                first = whole.peek()
        except Exception:
            if length is None:
                raise
            first = []  # Lightning would read a sized stream only after the start hooks, which it may need
        return starts_alike(self._data, [mark_of(batch) for batch in first], length)

    def _cutting_collate(self, loader: DataLoader) -> CuttingCollate:
        assert self._exact is not None
        cutter = self._exact.cutter(loader.batch_size)
        collate = CuttingCollate(loader.collate_fn, cutter, self._data.me, self._exact.order.seed or 0)
        collate.epoch.fill_(self._trainer.current_epoch)
        return collate

    def _whole(self, loader: Any) -> LoaderPass:
        shows_progress = self._trainer.is_global_zero and self._trainer.progress_bar_callback is not None
        return LoaderPass(loader, shows_progress, follows_workers=self._exact_resume)


def _starts_late(loader: Any) -> bool:
    """Return whether Lightning reads nothing from `loader` before the epoch's start hooks, which may set it up."""
    return sized_len(loader) is not None and not getattr(loader, "num_workers", 0)
