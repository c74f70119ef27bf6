"""One fit in lockstep: which part acts at which point of the loops."""

import copy
import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from lightning_distplug.collectives.agreement import require_same, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import Group
from lightning_distplug.compat.metrics import forget_results
from lightning_distplug.compat.namespaces import from_lightning
from lightning_distplug.compat.training_loops import (
    epoch_is_over,
    is_accumulating,
    loader_states,
    step_fetches_for_itself,
    validation_time_is_up,
)
from lightning_distplug.compat.training_results import TrainingResults
from lightning_distplug.lockstep.signals import TERMINATE, Signals
from lightning_distplug.lockstep.stand_in import standing_in
from lightning_distplug.sharding.streams import sample_count
from lightning_distplug.training.exact import GlobalBatchFeed, warn_about_layers
from lightning_distplug.training.feed import Lineup, Offer, line_up
from lightning_distplug.training.late_hooks import has_late_hooks
from lightning_distplug.training.logged import EpochValues, StepValues
from lightning_distplug.training.monitors import first_ranks_values
from lightning_distplug.training.steps import AutomaticSteps, ManualSteps, Steps

# A rank with other values would leave a loop, or enter one, alone.
_LIMITS = "max_epochs", "min_epochs", "max_steps", "min_steps", "current_epoch", "global_step"
_SETTINGS = *_LIMITS, "accumulate_grad_batches", "val_check_interval", "check_val_every_n_epoch"


class _Fetcher:
    """Lightning's fetcher, with the batches and the end that all ranks agree on."""

    def __init__(self, own: Any, fetch: Callable[[Any], tuple[Any, bool]]) -> None:
        self._own, self._fetch = own, fetch

    def __next__(self) -> tuple[Any, int, int]:
        batch, self.done = self._fetch(self._own)
        return batch, self._own.fetched - 1, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)


def _guessed_size(batch: Any) -> int:
    try:
        return int(sample_count(batch) or 1)
    except Exception:  # a batch may be any object, and answer a question for `shape` in any way
        return 1


def _learning_rates(trainer: pl.Trainer) -> list[float]:
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return [float(group["lr"]) for group in groups if isinstance(group.get("lr"), float | Tensor)]


class Lockstep:
    """Observes the loops of a fit."""

    def __init__(
        self,
        trainer: pl.Trainer,
        group: Group,
        signals: Signals,
        results: TrainingResults,
        feed: GlobalBatchFeed | None,
    ) -> None:
        self._trainer, self._group, self._signals, self._results, self._feed = trainer, group, signals, results, feed
        self._step_values, self._epoch_values = StepValues(trainer, results), EpochValues(trainer, group, results)
        options = trainer, group, feed is not None, self._step_values, self._agree_after_training_step
        self._automatic, self._manual = AutomaticSteps(*options), ManualSteps(*options)
        self.should_stop = self.validation_is_due = False
        self.uneven_step = False  # whether a step is running whose batches differ in size, or have a stand-in
        self.before_signal: Callable[[], None] = lambda: None
        self.loader_position: list[Any] | None = None  # if the loaders themselves are a batch ahead
        self._agreed_signals = 0
        self._in_step, self._in_epoch = ExitStack(), ExitStack()
        self._own_fetcher: Any = None  # of a step that takes `dataloader_iter`
        self.has_stateful_loaders = self._has_start_hook = self._at_epoch_end = False
        self._has_late_hooks = self._agrees_at_end_of_step = True
        self._stand_ins = self._skips = 0

    @property
    def steps(self) -> Steps:
        return self._automatic if self._trainer.lightning_module.automatic_optimization else self._manual

    @property
    def last_step_skipped(self) -> bool:
        return self._automatic.skipped

    @property
    def nothing_to_learn(self) -> bool:
        return self._automatic.nothing_to_learn

    @property
    def finds_its_place(self) -> bool:
        return self._feed is not None and self._feed.splits

    def all_ranks(self, subject: str, value: Any) -> list[Any]:
        return share(Channel(self._group), subject, value)

    def agree(self, place: str, value: Any = None) -> list[Any]:
        """Pool what one rank alone may have decided, and return each rank's `value`."""
        trainer = self._trainer
        pending = self._signals.pending | TERMINATE * trainer.received_sigterm
        notes = self.all_ranks(place, (bool(trainer.should_stop), pending, validation_time_is_up(trainer), value))
        stops, signals, dues, values = zip(*notes, strict=True)
        self.should_stop, self.validation_is_due = any(stops), any(dues)
        self._agreed_signals = functools.reduce(operator.or_, signals)
        if self.should_stop:
            trainer.should_stop = True
        return list(values)

    def _agree_after_training_step(self, place: str, value: Any) -> list[Any]:
        self._agrees_at_end_of_step = self._has_late_hooks or self._own_fetcher is not None
        return self.agree(place, value)

    def _act_on_signals(self) -> None:
        if agreed := self._agreed_signals:
            self._agreed_signals = 0
            self.before_signal()
            self._signals.act(agreed)

    @contextmanager
    def fitting(self) -> Iterator[None]:
        trainer = self._trainer
        is_overridden = from_lightning(trainer, "utilities.model_helpers.is_overridden")
        self._has_start_hook = is_overridden("on_train_batch_start", trainer.lightning_module)
        with self._signals.deferred(), self._in_epoch:
            self._require_same_settings()
            yield
            self.agree("the end of training")
            self._act_on_signals()

    def _require_same_settings(self) -> None:
        settings = self.agree("the start of a fit", {name: getattr(self._trainer, name, None) for name in _SETTINGS})
        for name in _SETTINGS:
            values = {rank: str(theirs[name]) for rank, theirs in enumerate(settings)}
            require_same(f"The Trainer's {name}", values, "Give every rank the same settings and checkpoint.")

    def prepare_loaders(self, loaders: list[Any], combination: str) -> list[Any] | None:
        return None if self._feed is None else self._feed.prepare_loaders(loaders, combination)

    def after_setup(self, is_stateful: bool) -> None:
        if self._feed is not None:
            self._feed.after_setup()
        self.has_stateful_loaders = any(self.all_ranks("the loaders' kind", is_stateful)) and not self.finds_its_place

    @contextmanager
    def starting_epoch(self) -> Iterator[bool]:
        feed, trainer = self._feed, self._trainer
        self._stand_ins = self._skips = self._epoch_values.share_of_data = 0
        self._has_late_hooks = any(self.agree("the start of an epoch", has_late_hooks(trainer)))
        self.validation_is_due = False
        if feed is not None and trainer.world_size > 1:
            warn_about_layers(trainer.lightning_module)
            self._in_epoch.enter_context(feed.own_random_draws())
        if feed is not None and feed.splits:
            with feed.starting_epoch():
                yield True
        else:
            yield False

    @contextmanager
    def advancing(self, fetcher: Any) -> Iterator[Any]:
        self._own_fetcher = fetcher if step_fetches_for_itself(fetcher) else None
        try:
            with self._in_step:
                if self._own_fetcher is None:
                    yield _Fetcher(fetcher, self._fetch)
                else:
                    self._start_step(Lineup([1] * self._trainer.world_size, False))
                    yield fetcher
        finally:
            self.uneven_step = False

    def _fetch(self, fetcher: Any) -> tuple[Any, bool]:
        feed = self._feed if self.finds_its_place else None
        if feed is not None:
            feed.before_fetch()
        elif fetcher.length is None and self.has_stateful_loaders and not fetcher.done:
            self.loader_position = copy.deepcopy(loader_states(self._trainer))  # the fetcher reads one batch ahead
        elif fetcher.length is not None and fetcher.fetched >= fetcher.length < self._trainer.num_training_batches:
            fetcher.done = True  # after a resume, Lightning would start a shorter loader again
        try:
            batch, fetched = next(fetcher)[0], True
        except StopIteration:
            batch, fetched = None, False
        samples = feed.after_fetch() if feed is not None and fetched else _guessed_size(batch)
        offer = Offer(fetched, batch is not None, 0 if batch is None else samples, fetcher.done or not fetched)
        lineup, batch = line_up(self._group, offer, batch)
        if lineup.is_last:
            self.loader_position = None
        self._start_step(lineup)
        return batch, lineup.is_last

    def _start_step(self, lineup: Lineup) -> None:
        samples = lineup.samples[self._trainer.global_rank]
        self.steps.lineup, self.steps.skipped, self.uneven_step = lineup, False, not lineup.is_even
        self._agrees_at_end_of_step = True
        self._results.start_step(is_real=samples > 0)
        self._epoch_values.share_of_data += bool(samples) if self._feed is None else samples
        if not samples and lineup.real_ranks:
            self._stand_ins += 1
            self._in_step.enter_context(standing_in(self._trainer))

    def after_module_hook(self, name: str, response: Any) -> Any:
        if name == "on_train_batch_start" and self._has_start_hook:
            return -1 if any(self.all_ranks(name, bool(response == -1))) else response
        if name == "on_train_batch_end":
            self._end_step()
        elif name == "on_train_epoch_end":
            self._epoch_values.merge()
        elif name == "on_validation_model_eval":  # validation acts on signals too
            self.before_signal()
        return response

    def _end_step(self) -> None:
        self._skips += self.steps.skipped and self._trainer.global_rank in self.steps.lineup.real_ranks
        if not self._agrees_at_end_of_step:
            return
        is_last = self._own_fetcher is not None and self._own_fetcher.done
        own = self._step_values.announce(self.steps.logged_weight), is_last
        logged, lasts = zip(*self.agree("the end of a training step", own), strict=True)
        self._step_values.merge(logged)
        if len(set(lasts)) > 1:
            require_same(
                "The training data",
                {rank: "used up" if last else "not" for rank, last in enumerate(lasts)},
                "A step that takes `dataloader_iter` cannot stand in. Take `batch`, or give all ranks as many batches.",
            )

    def after_step(self, validated: bool) -> None:
        if validated:
            self.agree("the end of validation")
        # A checkpoint that is saved here resumes with the next batch, and lacks no gradients.
        if self._agreed_signals and not epoch_is_over(self._trainer) and not is_accumulating(self._trainer):
            self._act_on_signals()

    def after_steps(self) -> None:
        trainer = self._trainer
        self._in_epoch.close()
        if trainer.fit_loop.epoch_loop.batch_progress.is_last_batch:
            self.loader_position = None
        rates = _learning_rates(trainer)
        own = self._stand_ins, self._skips, rates
        stand_ins, skips, all_rates = zip(*self.agree("the end of an epoch", own), strict=True)
        if any(stand_ins) or any(skips):
            forget_results(trainer.lightning_module)  # a rank with a cached result would miss a metric's sync
            rank_zero_info(
                f"Epoch {trainer.current_epoch} was uneven. By rank, stand-in steps: {list(stand_ins)}; "
                f"skipped steps: {list(skips)}."
            )
        if any(theirs != rates for theirs in all_rates):
            rank_zero_warn(
                "The ranks have different learning rates, so their weights drift apart. If a schedule comes from a "
                "loader's length, use `trainer.estimated_stepping_batches`, which is the same on all ranks."
            )
        self._epoch_values.merge()
        self._at_epoch_end = True

    def after_epoch(self) -> None:
        self._at_epoch_end = False
        self._epoch_values.merge()  # serves a rank that has logged more in the last callbacks
        self.agree("the last hook of an epoch")
        self._act_on_signals()

    def common_values(self, read: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        if self._at_epoch_end:
            self._epoch_values.merge()
        return first_ranks_values(read(), self._group)
