"""A fit's training loaders. The loop iterates over a *pass* in the place of each, which may split its batches."""

import functools
from collections.abc import Sequence
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.loaders import stop_workers
from lightning_distplug.compat.training_loops import has_exact_length, training_loaders
from lightning_distplug.data.cuts import Cut, Pieces
from lightning_distplug.data.plan import even_runs
from lightning_distplug.training.feeding.balance import refuse_balance
from lightning_distplug.training.feeding.global_batches import GlobalBatchFeed
from lightning_distplug.training.feeding.passes import LoaderPass
from lightning_distplug.training.feeding.split_streams import Reading, SplitPass, require_same_streams
from lightning_distplug.training.feeding.stream_choice import StreamChoice
from lightning_distplug.training.options import TrainingOptions


class Loaders:
    """
    Attributes:
        passes: What the loop iterates over.
        is_held: True while a resume is pending. The loaders are then neither started nor loaded anew.
        are_shared_out: Whether we decide which samples a rank gets.
        has_exact_length: Whether they yield as many batches as their lengths say.
    """

    def __init__(self, trainer: pl.Trainer, channel: Channel, data: Channel, options: TrainingOptions) -> None:
        self._trainer, self._channel, self._data, self.options = trainer, channel, data, options
        self.exact = GlobalBatchFeed(trainer, channel, data, options) if options.exact else None
        self.passes: Sequence[Any] = []
        self.streams = StreamChoice(trainer, channel, data, options, self.exact)
        self._given: list[Any] = []  # the loaders that the passes were made for
        self.is_held = self.are_shared_out = self.has_exact_length = False
        self._known_splits: Sequence[bool] | None = None

    @property
    def is_dealt(self) -> bool:
        """Whether rank 0 draws the indices of the global batches, and deals them out."""
        return self.exact is not None and self.exact.deals

    @property
    def is_cut(self) -> bool:
        """Whether the passes yield `Pieces` of global batches."""
        return self.is_dealt or self.streams.collate is not None

    @property
    def plain(self) -> list[LoaderPass]:
        """The passes over whole loaders. Those that are dealt their batches need no position."""
        return [] if self.is_dealt else [getattr(each, "whole", each) for each in self.passes]

    @property
    def are_split(self) -> list[bool]:
        return [isinstance(each, SplitPass) for each in self.passes]

    @property
    def ended_with_a_repeat(self) -> bool:
        """Whether this rank's last batch is another rank's, and must not count. In combined loaders it does count."""
        return len(self.passes) == 1 and getattr(self.passes[0], "has_repeated", False)

    @property
    def shows_other_loaders(self) -> bool:
        """Whether `trainer.train_dataloader` is not what the loop iterates over."""
        # A stream that was meant to be cut, and turned out to differ between ranks, is still read through our copy.
        shown = set(map(id, training_loaders(self._trainer)))
        reads_a_copy = any(id(each.loader) not in shown for each in self.plain)
        return reads_a_copy or self.is_cut or any(each.is_idle for each in self.plain)

    def note(self) -> list[Reading]:
        """Return, for each round of the fit, what this rank has read of the split streams."""
        return [each.reading for each in self.passes if isinstance(each, SplitPass)]

    def hear(self, notes: Sequence[list[Reading]]) -> None:
        require_same_streams(notes)

    def from_all_ranks(self, subject: str, value: Any) -> list[Any]:
        return share(self._channel, subject, value)

    def prepare(self, loaders: list[Any], combination: str) -> list[Any] | None:
        """Return the loaders that the user is to see, or `None` if Lightning is to prepare them in its own way."""
        views = None if self.exact is None else self.exact.prepare_loaders(loaders, combination)
        if views is None:
            self.options.cuts_by_length(loaders)  # for its warning
        return views

    def make_passes(self, loaders: list[Any], may_wait: bool = True) -> None:
        """With `may_wait`, the look at a stream may be left until the epoch's start hooks have set it up."""
        self.close()
        self.streams.forget_passes()
        self._given = loaders
        step = self._trainer.lightning_module.training_step
        if self.exact is not None and is_param_in_hook_signature(step, "dataloader_iter", explicit=True):
            raise ValueError("exact_train cannot cut the batches of a step that takes `dataloader_iter`. Take `batch`.")
        if self.exact is not None and self.exact.deals:
            self.passes = self.exact.passes_for(loaders)
        else:
            known_splits = self._known_splits if self.is_held else None
            self.passes = self.streams.passes_for(loaders, known_splits, may_wait and not self.is_held)
        self.are_shared_out = self.is_cut or all(self.are_split)
        for each in self.plain:
            each.is_held = self.is_held
        if self.exact is not None and not self.is_cut:
            self._tell_of_obstacle(self.exact.obstacle)
        if self.options.balance:
            refuse_balance(self._trainer, self.options, self.is_dealt)

    def after_setup(self) -> None:
        self.has_exact_length = has_exact_length(self._trainer)

    def _tell_of_obstacle(self, reason: str | None) -> None:
        """Say why `exact_train` cannot cut the loaders' batches."""
        if reason == "it is a stream":
            reason = "it is a stream that makes its own batches, differs between ranks, or is one of several loaders"
            reason = "`shard_streams=False` leaves streams alone" if self.options.shard_streams is False else reason
        if self.options.micro_batch_size is not None:
            raise CollectiveError(
                f"micro_batch_size cannot cut the training loader's batches: {reason}. Give every rank the same plain "
                "DataLoader, or use `accumulate_grad_batches` in its place."
            )
        if self._data.peers:
            rank_zero_warn(
                f"exact_train cannot split the training loader: {reason}. Each rank loads whole batches, so the "
                "result depends on the rank count. A batch weighs as much as its first tensor has rows. If those are "
                "not its samples, return `num_items` from training_step."
            )

    def start_epoch(self) -> None:
        if self.streams.is_provisional:
            self.make_passes(self._given, may_wait=False)
        if self.exact is not None:
            self.exact.start_epoch()
        if self.streams.collate is not None:
            self.streams.collate.epoch.fill_(self._trainer.current_epoch)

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
        """Return each rank's samples in a global batch, as if it were cut evenly.

        With micro-batches the true counts may differ. Only their sum, and which ranks have any, are used then.
        """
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
        """Stop the workers of our copies of the loaders. Lightning stops only those of the loaders that it knows."""
        for each in self.passes if self.is_cut else ():
            stop_workers(getattr(each, "whole", each).loader)


def _batch_of(pieces: Pieces, at: int) -> Any:
    return pieces.batches[at]
