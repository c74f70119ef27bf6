"""One fit in lockstep: which part acts at which point of the loops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from tqdm.auto import tqdm

from lightning_distplug.collectives.agreement import require_same, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.metrics import forget_results
from lightning_distplug.compat.namespaces import from_lightning
from lightning_distplug.compat.raw_calls import watching_raw_calls
from lightning_distplug.compat.results import LocalResults
from lightning_distplug.compat.training_loops import (
    epoch_is_over,
    is_accumulating,
    step_fetches_for_itself,
)
from lightning_distplug.component import Groups
from lightning_distplug.data.random_state import States
from lightning_distplug.lockstep.peers import Peers
from lightning_distplug.lockstep.rounds import Round
from lightning_distplug.lockstep.signals import Signals
from lightning_distplug.lockstep.stand_in import StandIns
from lightning_distplug.training.decisions import Decisions
from lightning_distplug.training.feeding.feed import Feed, Shares
from lightning_distplug.training.feeding.fetching import AgreedFetcher, Fetching
from lightning_distplug.training.feeding.loaders import Loaders
from lightning_distplug.training.gradients.automatic import AutomaticSteps
from lightning_distplug.training.gradients.manual import ManualSteps
from lightning_distplug.training.gradients.replicas import require_one_model
from lightning_distplug.training.gradients.runner import Steps
from lightning_distplug.training.gradients.sharded import ShardedAutomaticSteps, ShardedManualSteps
from lightning_distplug.training.logged_values import LoggedValues
from lightning_distplug.training.micro_batches.modules import MicroModules
from lightning_distplug.training.micro_batches.pieces import MicroBatches
from lightning_distplug.training.micro_batches.refusals import refuse_conflicts, warn_about_layers
from lightning_distplug.training.options import TrainingOptions
from lightning_distplug.training.resume.pending import Resume
from lightning_distplug.training.resume.places import EPOCH_END, START_HOOKS, STEP, STEP_END, VALIDATION, Places
from lightning_distplug.training.resume.start_hooks import stored_state_kept

# A rank with other values would leave a loop, or enter one, alone.
_LIMITS = "max_epochs", "min_epochs", "max_steps", "min_steps", "current_epoch", "global_step"
_SETTINGS = *_LIMITS, "accumulate_grad_batches", "val_check_interval", "check_val_every_n_epoch"


class Lockstep:
    """Observes the loops of a fit."""

    def __init__(
        self,
        trainer: pl.Trainer,
        groups: Groups,
        signals: Signals,
        results: LocalResults,
        options: TrainingOptions,
        common_parameters: Callable[[], dict[str, Tensor]],
    ) -> None:
        channel, data = Channel(groups.control), Channel(groups.data)
        self._trainer, self._channel, self._signals, self._results = trainer, channel, signals, results
        self._options, self._feed, self._common_parameters = options, Feed(channel), common_parameters
        self.is_fitting = False
        self._steps_run = 0
        self.loaders = Loaders(trainer, channel, data, options)
        self._fetching = Fetching(trainer, self.loaders, channel.me)
        self._random_at_none: States | None = None
        self.decisions = Decisions(trainer, groups, signals, results, self.loaders.readings)
        self.values = LoggedValues(trainer, groups, results)
        self._peers = Peers(groups.peers, trainer.strategy.root_device)
        arguments = trainer, groups, options.exact, self.decisions
        self._automatic = (ShardedAutomaticSteps if groups.is_sharded else AutomaticSteps)(*arguments)
        self._manual = (ShardedManualSteps if groups.is_sharded else ManualSteps)(*arguments)
        self.places = Places(trainer, channel, data, self.loaders, self.values, self._automatic.state_dict)
        self._resume_from = partial(
            Resume, trainer=trainer, channel=channel, data=data, loaders=self.loaders, places=self.places
        )
        self.resume: Resume | None = None
        self.micro: MicroBatches | None = None
        self.uneven_step = False  # whether a step is running whose batches may differ in size, or have a stand-in
        self.has_had_no_step = False
        self._in_step, self._in_epoch, self._in_fit = ExitStack(), ExitStack(), ExitStack()
        self._own_fetcher: Any = None  # of a step that takes `dataloader_iter`
        self._responses: Round | None = None  # to `on_train_batch_start`
        self._has_start_hook = self._needs_new_iterator = False
        self._was_asked = self._ends_epoch = self._sees_raw_calls = False
        self._logs_late: bool | None = None  # whether hooks after `training_step` log values that are merged
        self._stand_ins = self._skips = 0

    @property
    def steps(self) -> Steps:
        return self._automatic if self._trainer.lightning_module.automatic_optimization else self._manual

    @property
    def finds_its_place(self) -> bool:
        return self.loaders.is_dealt

    @property
    def passes(self) -> Sequence[Any]:
        return self.loaders.passes

    @property
    def shows_other_loaders(self) -> bool:
        return self.loaders.is_cut or any(each.is_held for each in self.loaders.plain)

    @property
    def holds_loaders(self) -> bool:
        return self.resume is not None and self.resume.holds_loaders

    @property
    def goes_on_in_epoch(self) -> bool:
        return self.resume is not None and self.resume.is_in_epoch

    @property
    def is_cut_up(self) -> bool:
        return self.micro is not None and self.micro.modules is None

    def take_place(self, saved: dict[str, Any] | None) -> None:
        self.resume = None if saved is None else self._resume_from(saved)

    def all_ranks(self, subject: str, value: Any) -> list[Any]:
        return share(self._channel, subject, value)

    def _act_on_signals(self) -> None:
        if agreed := self.decisions.signals:
            self.decisions.signals = 0
            self._gather_place()
            self._signals.act(agreed)

    def _gather_place(self) -> None:
        if self._options.exact_resume:
            self.places.gather_ahead()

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
            self._in_fit.callback(self.loaders.close)
            self._start_micro_batches()
            self.places.start_fit()
            if self.resume is not None and self.resume.fits:
                self.resume.start(self._in_fit)
            elif self.resume is not None:
                self.resume, self._needs_new_iterator = None, True
                self.loaders.release()
            yield
            self.decisions.agree("the end of training")
            self._act_on_signals()
            if self._options.exact_resume:
                self.places.gather_at_end()

    def _start_micro_batches(self) -> None:
        trainer, options = self._trainer, self._options
        if options.micro_batch_size is not None:
            selectors = options.micro_batch_modules
            modules = MicroModules(trainer, selectors, self._in_fit) if selectors else None
            refuse_conflicts(trainer, modules.named if modules else ())
            self.micro = MicroBatches(trainer, self._results, modules)
            self._in_fit.callback(self.micro.end_step)

    def micro_batches(self, first: Any) -> Iterator[tuple[Any, bool]]:
        assert self.micro is not None
        return self.micro.each(first, self.steps)

    def run_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.micro is not None:
            training_step = partial(self.micro.around, self.steps, training_step)
        else:
            self._peers.align_random_state()
        output = self.steps(training_step, *args, **kwargs)
        if self._random_at_none is not None and not self.steps.call_count:
            # A resumed run may stand in on another batch, and must go on with the same draws.
            self.places.random.set(self._random_at_none)
        return output

    def _require_same_settings(self) -> None:
        own = {name: getattr(self._trainer, name, None) for name in _SETTINGS}
        settings = self.decisions.agree("the start of a fit", own)
        for name in _SETTINGS:
            values = {rank: str(theirs[name]) for rank, theirs in enumerate(settings)}
            require_same(f"The Trainer's {name}", values, "Give every rank the same settings and checkpoint.")

    def require_one_model(self, call: str = "the comparison of the ranks' weights") -> None:
        if not self._trainer.interrupted:
            self._automatic.items.require_counts()
        if self._channel.peers and not self._trainer.interrupted:
            require_one_model(self._channel, call, self._common_parameters(), self._trainer.global_step)

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        with self.resume.setting_up() if self.resume is not None and self.holds_loaders else nullcontext():
            self.places.at_setup = self._trainer.current_epoch, self.places.random.get()
            yield

    def prepare_loaders(self, loaders: list[Any], combination: str) -> list[Any] | None:
        return self.loaders.prepare(loaders, combination)

    def make_passes(self, loaders: list[Any]) -> None:
        resume = self.resume if self.holds_loaders else None
        takes_iterator = is_param_in_hook_signature(
            self._trainer.lightning_module.training_step, "dataloader_iter", explicit=True
        )
        self.loaders.make_passes(loaders, None if resume is None else resume.known_splits, takes_iterator)
        for each in self.loaders.plain:
            each.is_held = resume is not None

    def after_setup(self) -> None:
        self._fetching.after_setup()

    def before_epoch(self) -> None:
        if self.resume is not None:
            self.resume.before_epoch()
        self.places.enter(START_HOOKS, holds=True)

    def in_start_hooks(self) -> AbstractContextManager[None]:
        self.places.at_hooks = self.places.random.get()
        return stored_state_kept(self._trainer) if self.goes_on_in_epoch else nullcontext()

    @contextmanager
    def starting_epoch(self) -> Iterator[bool]:
        """Yield whether the loaders must be started anew, where Lightning would not."""
        exact, trainer, resume = self.loaders.exact, self._trainer, self.resume
        self._stand_ins = self._skips = 0
        self._feed.forecasts, self._ends_epoch, self.steps.stand_ins = None, False, StandIns(trainer)
        self.has_had_no_step = self.goes_on_in_epoch
        self.values.start_epoch()
        self.decisions.agree("the start of an epoch")
        self.decisions.validation_is_due = False
        self._peers.align_random_state()
        if exact is not None and (self._channel.peers or self.micro is not None):
            if self.micro is None:
                warn_about_layers(trainer.lightning_module, None)
            elif self.micro.modules is not None and self._channel.peers:
                warn_about_layers(trainer.lightning_module, self.micro.modules.named)
            self._in_epoch.enter_context(exact.own_random_draws())
        if exact is not None and exact.deals and resume is None:
            exact.follow_lightnings_resume()
        if resume is None or not resume.is_in_epoch:
            self.places.sample_offset = 0
        self.loaders.start_epoch()
        with nullcontext() if resume is None else resume.starting_loaders():
            yield self.loaders.is_dealt or resume is not None or self._needs_new_iterator
        self._needs_new_iterator = False
        self.places.start_steps()

    def unfinished_step(self) -> tuple[bool, bool]:
        resume, self.resume = self.resume, None
        if resume is None or not resume.is_in_epoch:
            return False, False
        self.values.go_on_from([each["logged"] for each in resume.saved["ranks"]])
        if "accumulation" in resume.saved:
            self._automatic.load_state_dict(resume.saved["accumulation"])
        if resume.stage != STEP:
            self.places.enter(resume.stage)
        return resume.stage != STEP, resume.stage == VALIDATION

    @contextmanager
    def advancing(self, fetcher: Any) -> Iterator[Any]:
        self._own_fetcher = fetcher if step_fetches_for_itself(fetcher) else None
        self._peers.align_random_state()
        self.places.before_fetch(reads_ahead=self._own_fetcher is None and fetcher.length is None)
        try:
            with self._in_step:
                if self._own_fetcher is None:
                    yield AgreedFetcher(fetcher, self._fetch)
                else:
                    self._was_asked = True
                    self._start_step(Shares([1] * self._channel.size, False), 1, None)
                    yield fetcher
        finally:
            self.uneven_step = False

    def _fetch(self, fetcher: Any) -> tuple[Any, bool]:
        offer, batch, pieces, planned, forecast = self._fetching(fetcher)
        if pieces is not None and self.micro is not None and (exact := self.loaders.exact) is not None:
            self.micro.start_step(pieces, exact.order.seed_of_step(self._trainer.fit_loop.batch_idx + 1))
        self._random_at_none = self.places.random.get() if offer.fetched and not offer.has_batch else None
        self._was_asked = self._feed.forecasts is None
        shares, batch = self._feed.start_step(offer, batch, planned)
        self._start_step(shares, offer.samples, forecast)
        return batch, shares.is_last

    def _start_step(self, shares: Shares, samples: int, forecast: int | None) -> None:
        steps, self.has_had_no_step = self.steps, False
        steps.start(shares, samples, forecast)
        self.uneven_step = not shares.is_even
        self.decisions.logged_weight = samples if self._options.exact else None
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

    def before_module_hook(self, name: str) -> None:
        if name == "on_train_epoch_end":
            self.places.end_epoch(EPOCH_END)

    def before_validation(self) -> None:
        self.places.enter(VALIDATION, holds=True)
        if self._trainer.world_size > 1:  # validation acts on signals too
            self._gather_place()

    def after_module_hook(self, name: str, response: Any) -> Any:
        if name == "on_train_batch_start" and self._has_start_hook:
            return -1 if self._ends_epoch or self._all_leave(bool(response == -1)) else None
        if name == "on_train_batch_end":
            self._end_step()
        elif name == "on_train_epoch_end":
            self.values.merge()
            self.places.note_epoch_values()
        elif name == "on_validation_model_eval":
            self.places.has_validated = True
            self.require_one_model()
        elif name == "on_validation_epoch_end" and self.is_fitting:
            self.places.enter(STEP_END)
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
        if self.micro is not None:
            self.micro.end_step()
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
        self.places.enter(STEP)
        if str(self._steps_run).rstrip("0") == "1":  # after 1, 10, 100 and so on
            self.require_one_model()
        if validated:
            self.decisions.agree("the end of validation")
        # A checkpoint that is saved here resumes with the next batch, and lacks no gradients.
        if self.decisions.signals and not epoch_is_over(self._trainer) and not is_accumulating(self._trainer):
            self._act_on_signals()

    def after_steps(self) -> None:
        trainer = self._trainer
        self.places.end_steps()
        self.loaders.end_epoch()
        self._in_epoch.close()
        self._feed.end_step()
        own = self._stand_ins, self._skips
        stand_ins, skips = zip(*self.decisions.agree("the end of an epoch", own), strict=True)
        if any(stand_ins) or any(skips):
            forget_results(trainer.lightning_module)  # a rank with a cached result would miss a metric's sync
        if self._channel.peers and (any(stand_ins) or any(skips)):
            with tqdm.external_write_mode():  # or the line would start at the end of the progress bar
                rank_zero_info(
                    f"Epoch {trainer.current_epoch} was uneven. By rank, stand-in steps: {list(stand_ins)}; "
                    f"skipped steps: {list(skips)}."
                )
        self.require_one_model()
        self.values.end_steps(self.steps.made_calls)

    def after_epoch(self) -> None:
        self.values.end_epoch()
        self.places.end_epoch(START_HOOKS)
        self.decisions.agree("the last hook of an epoch")
        self._act_on_signals()
