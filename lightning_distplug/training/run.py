"""One fit in lockstep: which part acts at which point of the loops."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_distplug.collectives.agreement import require_same, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.metrics import forget_results
from lightning_distplug.compat.namespaces import from_lightning
from lightning_distplug.compat.raw_calls import watching_raw_calls
from lightning_distplug.compat.results import LocalResults
from lightning_distplug.compat.training_loops import (
    epoch_is_over,
    has_exact_length,
    is_accumulating,
    loader_states,
    step_fetches_for_itself,
)
from lightning_distplug.data.streams import samples_in
from lightning_distplug.lockstep.rounds import Round
from lightning_distplug.lockstep.signals import Signals
from lightning_distplug.lockstep.stand_in import StandIns
from lightning_distplug.training.automatic_steps import AutomaticSteps
from lightning_distplug.training.decisions import Decisions
from lightning_distplug.training.exact import GlobalBatchFeed, warn_about_layers
from lightning_distplug.training.feed import MORE_BATCHES, NO_BATCH, SOME_BATCH, Feed, Offer, Shares
from lightning_distplug.training.logged_values import LoggedValues
from lightning_distplug.training.manual_steps import ManualSteps
from lightning_distplug.training.replicas import require_one_model
from lightning_distplug.training.steps import Steps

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


class Lockstep:
    """Observes the loops of a fit."""

    def __init__(
        self,
        trainer: pl.Trainer,
        channel: Channel,
        signals: Signals,
        results: LocalResults,
        exact: GlobalBatchFeed | None,
        common_parameters: Callable[[], dict[str, Tensor]],
    ) -> None:
        self._trainer, self._channel, self._signals, self._results = trainer, channel, signals, results
        self._exact, self._feed, self._common_parameters = exact, Feed(channel), common_parameters
        self.is_fitting = False
        self._steps_run = 0
        self.decisions = Decisions(trainer, channel, signals, results)
        self.values = LoggedValues(trainer, channel, results)
        options = trainer, channel, exact is not None, self.decisions
        self._automatic, self._manual = AutomaticSteps(*options), ManualSteps(*options)
        self.uneven_step = False  # whether a step is running whose batches may differ in size, or have a stand-in
        self.before_signal: Callable[[], None] = lambda: None
        self.loader_position: list[Any] | None = None  # if the loaders themselves are a batch ahead
        self._in_step, self._in_epoch, self._in_fit = ExitStack(), ExitStack(), ExitStack()
        self._own_fetcher: Any = None  # of a step that takes `dataloader_iter`
        self._responses: Round | None = None  # to `on_train_batch_start`
        self.has_stateful_loaders = self._has_start_hook = self._has_exact_length = False
        self._was_asked = self._ends_epoch = self._has_had_none = self._sees_raw_calls = False
        self._logs_late: bool | None = None  # whether hooks after `training_step` log values that are merged
        self._stand_ins = self._skips = 0

    @property
    def steps(self) -> Steps:
        return self._automatic if self._trainer.lightning_module.automatic_optimization else self._manual

    @property
    def finds_its_place(self) -> bool:
        return self._exact is not None and self._exact.splits

    def all_ranks(self, subject: str, value: Any) -> list[Any]:
        return share(self._channel, subject, value)

    def _act_on_signals(self) -> None:
        if agreed := self.decisions.signals:
            self.decisions.signals = 0
            self.before_signal()
            self._signals.act(agreed)

    @contextmanager
    def fitting(self) -> Iterator[None]:
        trainer = self._trainer
        is_overridden = from_lightning(trainer, "utilities.model_helpers.is_overridden")
        self._has_start_hook = is_overridden("on_train_batch_start", trainer.lightning_module)
        self._sees_raw_calls = False
        with self._signals.deferred(), self._in_fit, self._in_epoch:
            self._require_same_settings()
            self.is_fitting = True
            self._in_fit.callback(setattr, self, "is_fitting", False)
            yield
            self.decisions.agree("the end of training")
            self._act_on_signals()

    def _require_same_settings(self) -> None:
        own = {name: getattr(self._trainer, name, None) for name in _SETTINGS}
        settings = self.decisions.agree("the start of a fit", own)
        for name in _SETTINGS:
            values = {rank: str(theirs[name]) for rank, theirs in enumerate(settings)}
            require_same(f"The Trainer's {name}", values, "Give every rank the same settings and checkpoint.")

    def require_one_model(self, call: str = "the comparison of the ranks' weights") -> None:
        if self._channel.peers and not self._trainer.interrupted:
            require_one_model(self._channel, call, self._common_parameters(), self._trainer.global_step)

    def prepare_loaders(self, loaders: list[Any], combination: str) -> list[Any] | None:
        return None if self._exact is None else self._exact.prepare_loaders(loaders, combination)

    def after_setup(self, is_stateful: bool) -> None:
        if self._exact is not None:
            self._exact.after_setup()
        self._has_exact_length = has_exact_length(self._trainer)
        self.has_stateful_loaders = any(self.all_ranks("the loaders' kind", is_stateful)) and not self.finds_its_place

    @contextmanager
    def starting_epoch(self) -> Iterator[bool]:
        exact, trainer = self._exact, self._trainer
        self._stand_ins = self._skips = 0
        self._feed.forecasts, self._ends_epoch, self.steps.stand_ins = None, False, StandIns(trainer)
        self.values.start_epoch()
        self.decisions.agree("the start of an epoch")
        self.decisions.validation_is_due = False
        if exact is not None and self._channel.peers:
            warn_about_layers(trainer.lightning_module)
            self._in_epoch.enter_context(exact.own_random_draws())
        if exact is not None and exact.splits:
            with exact.starting_epoch():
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
                    self._was_asked = True
                    self._start_step(Shares([1] * self._channel.size, False), 1, None)
                    yield fetcher
        finally:
            self.uneven_step = False

    def _fetch(self, fetcher: Any) -> tuple[Any, bool]:
        exact = self._exact if self.finds_its_place else None
        if exact is not None:
            exact.before_fetch()
        elif fetcher.length is None and self.has_stateful_loaders and not fetcher.done:
            self.loader_position = copy.deepcopy(loader_states(self._trainer))  # the fetcher reads one batch ahead
        elif fetcher.length is not None and fetcher.fetched >= fetcher.length < self._trainer.num_training_batches:
            fetcher.done = True  # after a resume, Lightning would start a shorter loader again
        try:
            batch, fetched = next(fetcher)[0], True
        except StopIteration:
            batch, fetched = None, False
        is_last, planned = fetcher.done or not fetched, None
        if exact is not None:
            planned = Shares(exact.after_fetch() if fetched else (), is_last)
        samples = 0
        if batch is not None:
            samples = (
                planned.samples[self._channel.me] if planned else samples_in(batch, self._trainer.train_dataloader)
            )
        self._has_had_none |= fetched and batch is None
        self._was_asked = self._feed.forecasts is None
        shares, batch = self._feed.start_step(Offer(fetched, batch is not None, samples, is_last), batch, planned)
        if shares.is_last:
            self.loader_position = None
        self._start_step(shares, samples, self._forecast(fetcher, is_last))
        return batch, shares.is_last

    def _forecast(self, fetcher: Any, is_last: bool) -> int | None:
        if self._has_had_none or (self._exact is not None and not self._exact.splits):
            return None
        if is_last:
            return NO_BATCH
        return min(fetcher.length - fetcher.fetched, MORE_BATCHES) if self._has_exact_length else SOME_BATCH

    def _start_step(self, shares: Shares, samples: int, forecast: int | None) -> None:
        steps = self.steps
        steps.start(shares, samples > 0, forecast)
        self.uneven_step = not shares.is_even
        self.decisions.logged_weight = None if self._exact is None else samples
        self._results.start_step(is_stand_in=not samples)
        if samples:
            self.values.tally.add_step(0, samples)
        elif shares.real_ranks:
            self._stand_in()
        if steps.sizes_differ and not self._sees_raw_calls:
            self._sees_raw_calls = True
            self._in_fit.enter_context(watching_raw_calls())

    def _stand_in(self) -> None:
        self._stand_ins += 1
        self.steps.is_real = False
        self._in_step.enter_context(self.steps.stand_ins.step())

    def after_module_hook(self, name: str, response: Any) -> Any:
        if name == "on_train_batch_start" and self._has_start_hook:
            return -1 if self._ends_epoch or self._all_leave(bool(response == -1)) else None
        if name == "on_train_batch_end":
            self._end_step()
        elif name == "on_train_epoch_end":
            self.values.merge()
        elif name == "on_validation_model_eval":  # validation acts on signals too
            self.before_signal()
            self.require_one_model()
        return response

    def _all_leave(self, leaves: bool) -> bool:
        """Ranks that go on do not wait to hear of one that ends the epoch. That one stands in for a last step."""
        responses = Round(self._channel, "on_train_batch_start", leaves)
        if (leaves or self._was_asked) and (any if self._was_asked else all)(responses.notes()):
            return True
        if leaves and self.steps.is_real:
            self._stand_in()
        self._responses = responses
        return False

    def _end_step(self) -> None:
        steps, decisions = self.steps, self.decisions
        self._skips += steps.skipped and steps.is_real
        self._feed.end_step()
        self._feed.forecasts = steps.forecasts
        if self._responses is not None:
            self._ends_epoch, self._responses = any(self._responses.notes()), None
        if self._logs_late is False and not decisions.had_late_values and self._own_fetcher is None:
            decisions.defer_values()
            return
        lasts = decisions.agree("the end of a training step", self._own_fetcher is not None and self._own_fetcher.done)
        self._logs_late = self._logs_late or decisions.merged_values
        require_same(
            "The training data",
            {rank: "used up" if last else "not" for rank, last in enumerate(lasts)},
            "A step that takes `dataloader_iter` cannot stand in. Take `batch`, or give all ranks as many batches.",
        )

    def after_step(self, validated: bool) -> None:
        self._steps_run += 1
        if str(self._steps_run).rstrip("0") == "1":  # after 1, 10, 100 and so on
            self.require_one_model()
        if validated:
            self.decisions.agree("the end of validation")
        # A checkpoint that is saved here resumes with the next batch, and lacks no gradients.
        if self.decisions.signals and not epoch_is_over(self._trainer) and not is_accumulating(self._trainer):
            self._act_on_signals()

    def after_steps(self) -> None:
        trainer = self._trainer
        self._in_epoch.close()
        self._feed.end_step()
        if trainer.fit_loop.epoch_loop.batch_progress.is_last_batch:
            self.loader_position = None
        own = self._stand_ins, self._skips
        stand_ins, skips = zip(*self.decisions.agree("the end of an epoch", own), strict=True)
        if any(stand_ins) or any(skips):
            forget_results(trainer.lightning_module)  # a rank with a cached result would miss a metric's sync
            rank_zero_info(
                f"Epoch {trainer.current_epoch} was uneven. By rank, stand-in steps: {list(stand_ins)}; "
                f"skipped steps: {list(skips)}."
            )
        self.require_one_model()
        self.values.end_steps(self.steps.made_calls)

    def after_epoch(self) -> None:
        self.values.end_epoch()
        self.decisions.agree("the last hook of an epoch")
        self._act_on_signals()
