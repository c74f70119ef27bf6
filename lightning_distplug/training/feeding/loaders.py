"""A fit's loaders: which pass serves each, and what a fetch brings."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader

from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.loaders import is_indexed, stop_workers, with_attributes
from lightning_distplug.compat.training_loops import has_exact_length
from lightning_distplug.data.cuts import Cut, Pieces
from lightning_distplug.data.fingerprint import fingerprint_of
from lightning_distplug.data.plan import even_runs
from lightning_distplug.data.random_state import PrivateState, RandomState
from lightning_distplug.training.feeding.global_batches import GlobalBatchFeed
from lightning_distplug.training.feeding.passes import LoaderPass
from lightning_distplug.training.feeding.split_streams import CuttingCollate, Reading, SplitPass, require_same_streams
from lightning_distplug.training.options import TrainingOptions


class Loaders:
    """
    Attributes:
        passes: What the loop iterates over.
        is_cut: Whether they yield `Pieces` of global batches.
        is_held: True while a resume is pending. The loaders are then neither started nor loaded anew.
        has_exact_length: Whether they yield as many batches as their lengths say.
    """

    def __init__(self, trainer: pl.Trainer, channel: Channel, data: Channel, options: TrainingOptions) -> None:
        self._trainer, self._channel, self._data, self._options = trainer, channel, data, options
        self.exact = GlobalBatchFeed(trainer, channel, data, options) if options.exact else None
        self.passes: Sequence[Any] = []
        self._collate: CuttingCollate | None = None
        self.is_held = self.has_exact_length = False
        self._known_splits: Sequence[bool] | None = None

    @property
    def is_dealt(self) -> bool:
        return self.exact is not None and self.exact.deals

    @property
    def is_cut(self) -> bool:
        return self.is_dealt or self._collate is not None

    @property
    def plain(self) -> list[LoaderPass]:
        """The passes over whole loaders. Those that are dealt their batches need no position."""
        return [] if self.is_dealt else [getattr(each, "whole", each) for each in self.passes]

    @property
    def are_split(self) -> list[bool]:
        return [isinstance(each, SplitPass) for each in self.passes]

    @property
    def ended_with_a_repeat(self) -> bool:
        """Beside other loaders, whose batches are new, a repeat is trained on."""
        return len(self.passes) == 1 and getattr(self.passes[0], "has_repeated", False)

    @property
    def shows_other_loaders(self) -> bool:
        """Whether `trainer.train_dataloader` is not what the loop iterates over."""
        return self.is_cut or any(each.is_held for each in self.plain)

    def note(self) -> list[Reading]:
        """Return, for each round of the fit, what this rank has read of the split streams."""
        return [each.reading for each in self.passes if isinstance(each, SplitPass)]

    def hear(self, notes: Sequence[list[Reading]]) -> None:
        require_same_streams(notes)

    def from_all_ranks(self, subject: str, value: Any) -> list[Any]:
        return share(self._channel, subject, value)

    def prepare(self, loaders: list[Any], combination: str) -> list[Any] | None:
        views = None if self.exact is None else self.exact.prepare_loaders(loaders, combination)
        if views is None:
            self._options.cuts_by_length(loaders)
        return views

    def make_passes(self, loaders: list[Any]) -> None:
        step = self._trainer.lightning_module.training_step
        takes_iterator = is_param_in_hook_signature(step, "dataloader_iter", explicit=True)
        self._make_passes(loaders, self._known_splits if self.is_held else None, takes_iterator)
        for each in self.plain:
            each.is_held = self.is_held

    def after_setup(self) -> None:
        self.has_exact_length = has_exact_length(self._trainer)

    def _make_passes(self, loaders: list[Any], known_splits: Sequence[bool] | None, takes_iterator: bool) -> None:
        self.close()
        before, self._collate = self.passes, None
        if self.exact is not None and takes_iterator:
            raise ValueError("exact_train cannot cut the batches of a step that takes `dataloader_iter`. Take `batch`.")
        if self.exact is not None and self.exact.deals:
            self.passes = self.exact.passes_for(loaders)
            return
        is_wanted = self._options.shard_streams is not False and (self._data.peers or self.exact)
        kinds = share(self._channel, "the training loaders", [not is_indexed(each) for each in loaders])
        passes: list[Any] = []
        for index, loader in enumerate(loaders):
            known = known_splits[index] if known_splits is not None and len(known_splits) == len(loaders) else None
            if is_wanted and known is not False and all(each == kinds[0] and each[index] for each in kinds):
                earlier = getattr(before[index], "private", None) if index < len(before) else None
                passes.append(
                    self._stream_pass(
                        loader, earlier, len(loaders) == 1 and not takes_iterator, needs_look=known is None
                    )
                )
            else:
                passes.append(self._pass(loader))
        self.passes = passes
        if self.exact is not None and not self.is_cut:
            self._tell_of_obstacle(self.exact.obstacle)

    def _pass(self, loader: Any) -> LoaderPass:
        return LoaderPass(loader, self._trainer.is_global_zero and self._trainer.progress_bar_callback is not None)

    def _stream_pass(self, loader: Any, private: PrivateState | None, is_alone: bool, needs_look: bool) -> Any:
        whole, collate, data = self._pass(loader), None, self._data
        if self.exact is not None and is_alone and isinstance(loader, DataLoader) and loader.batch_size is not None:
            collate = CuttingCollate(
                loader.collate_fn, self.exact.cutter(loader.batch_size), data.me, self.exact.order.seed or 0
            )
            collate.epoch.fill_(self._trainer.current_epoch)
            whole = self._pass(with_attributes(loader, collate_fn=collate))
        if needs_look:
            with nullcontext() if private is None else private.in_use():
                is_same = self._starts_alike(whole)
            if not is_same:
                if self._options.shard_streams:
                    rank_zero_warn(
                        "shard_streams=True leaves the training stream as it is, because it starts differently on "
                        "each rank. That is right if it shards itself. If it is only shuffled or augmented, each rank "
                        "trains on all of it: give it the same seed on every rank."
                    )
                if collate is not None and not whole.replace_first(collate.turn_off()):
                    return self._pass(loader)  # its workers have cut the batches that they read ahead
                return whole
        self._collate = collate
        rank, ranks = (data.me, data.size) if collate is None else (0, 1)
        return SplitPass(whole, private or PrivateState(RandomState()), rank, ranks)

    def _starts_alike(self, whole: LoaderPass) -> bool:
        length = sized_len(whole)
        try:
            first = whole.peek()
        except Exception:
            if length is None:
                raise
            first = []  # Lightning would start it only after the start hooks, which it may need
        # A bare number, as from `range(steps)`, is no sample: such a step makes its own data on each rank.
        has_samples = self._options.shard_streams or not any(isinstance(each, int | float | None) for each in first)
        batches = (each.checksum if isinstance(each, Pieces) else each for each in first)
        mark = fingerprint_of(batches) if has_samples else None
        marks = share(self._data, "the training stream", (length, mark))
        return not self._data.peers or (mark is not None and len(set(marks)) == 1)

    def _tell_of_obstacle(self, reason: str | None) -> None:
        if reason == "it is a stream":
            reason = "it is a stream that makes its own batches, differs between ranks, or is one of several loaders"
            reason = "`shard_streams=False` leaves streams alone" if self._options.shard_streams is False else reason
        if self._options.micro_batch_size is not None:
            raise CollectiveError(
                f"micro_batch_size cannot cut the training loader's batches: {reason}. Give every rank the same plain "
                "DataLoader, or use `accumulate_grad_batches` in its place."
            )
        if self._data.peers:
            rank_zero_warn(
                f"exact_train cannot split the training loader: {reason}. Each rank loads whole batches, weighted "
                "by their samples, so the result depends on the rank count."
            )

    def start_epoch(self) -> None:
        if self.exact is not None:
            self.exact.start_epoch()
        if self._collate is not None:
            self._collate.epoch.fill_(self._trainer.current_epoch)

    def end_epoch(self) -> None:
        for each in self.plain:
            each.end_epoch()

    def hold(self, known_splits: Sequence[bool] | None) -> None:
        """`known_splits` says which streams the checkpoint's run split."""
        self.is_held, self._known_splits = True, known_splits

    def release(self) -> None:
        self.is_held = False
        for each in self.plain:
            each.is_held = False

    def samples_by_rank(self, cut: Cut) -> list[int]:
        """With micro-batches, only their sum and the ranks that have any are exact."""
        shares = [*map(len, even_runs(range(cut.samples), cut.ranks)), *[0] * (self._data.size - cut.ranks)]
        return [count for count in shares for _ in range(self._channel.size // self._data.size)]

    def unpack(self, fetched: Any) -> Pieces:
        """Join the loaders' pieces, so that each batch has the structure of the user's loaders."""
        found: list[Pieces] = []
        apply_to_collection(fetched, Pieces, found.append)
        count = len(found[0].batches)
        batches = [apply_to_collection(fetched, Pieces, functools.partial(_batch_of, at=at)) for at in range(count)]
        if self.exact is not None and self.exact.deals:
            self.exact.after_fetch(found[0].checksum)
        return Pieces(found[0].cut, batches, found[0].checksum)

    def close(self) -> None:
        """Lightning stops only the workers of the loaders that it shows."""
        for each in self.passes if self.is_cut else ():
            stop_workers(getattr(each, "whole", each).loader)


def _batch_of(pieces: Pieces, at: int) -> Any:
    return pieces.batches[at]
