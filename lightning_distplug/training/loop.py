"""A fit on ranks that keep step, whatever data each has. This file is the order in which things happen.

Lightning runs its own loops, and calls the methods of `Loop` at the points below (`compat/fit_loops.py`). A *round* is
one small message from every rank to every other (`decisions.py`). A *stand-in* is a step that a rank without a batch
runs on a borrowed one, so that every collective finds it.

    fit:
        require the same limits on all ranks, and go to a checkpoint's place                    resume/
        for each epoch:
            epoch_start_hooks: Lightning calls on_train_epoch_start
            starting_loaders: a round; Lightning starts the loaders                             feeding/
            until no rank has a batch:
                step:
                    fetch a batch, and make the step's record: who has how many samples         feeding/, step.py
                    a rank without a batch borrows one, and stands in
                    on_train_batch_start; a -1 from one rank ends the epoch for all
                    run_training_step, once for each micro-batch                                micro_batches/
                        start the step's round: had a loss, has a next batch, must stop         gradients/
                        run_backward, with the weight that was expected
                        read the round, and rescale the gradients if some rank had no loss
                    the optimizer's step
                    on_train_batch_end; a second round if hooks may log values or stop there    late_stops.py
                after_step: Lightning validates, if that is due; all ranks act on a signal
            epoch_end:
                a round; compare the ranks' weights; merge the epoch's logged values            logged_values.py
                on_train_epoch_end, and checkpoints; a round; all ranks act on a signal

`Resuming` is told of each of these points, since a checkpoint may be saved at any of them. `Pace` times some
steps, to find a slow rank (`pace/`).
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from tqdm.auto import tqdm

from lightning_distplug.collectives.agreement import require_same
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.hook_calls import RunHook
from lightning_distplug.compat.metrics import forget_results
from lightning_distplug.compat.namespaces import from_lightning, is_lightning
from lightning_distplug.compat.raw_calls import watching_raw_calls
from lightning_distplug.compat.results import LocalResults
from lightning_distplug.compat.training_loops import epoch_is_over, is_accumulating, step_fetches_for_itself
from lightning_distplug.component import Groups
from lightning_distplug.data.random_state import RandomState
from lightning_distplug.lockstep.peers import Peers
from lightning_distplug.lockstep.rare_checks import is_power_of_ten
from lightning_distplug.lockstep.rounds import Round
from lightning_distplug.lockstep.signals import TERMINATE, Signals
from lightning_distplug.lockstep.unfrozen import Unfrozen
from lightning_distplug.training.decisions import Decisions
from lightning_distplug.training.feeding.feed import AgreedFetcher, Feed
from lightning_distplug.training.feeding.loaders import Loaders
from lightning_distplug.training.gradients.automatic import AutomaticRunner
from lightning_distplug.training.gradients.common_loss import loss_over_ranks
from lightning_distplug.training.gradients.failed_backward import BackwardGuard
from lightning_distplug.training.gradients.manual import ManualRunner
from lightning_distplug.training.gradients.replicas import Replicas
from lightning_distplug.training.gradients.runner import StepRunner
from lightning_distplug.training.gradients.sharded import ShardedAutomaticRunner, ShardedManualRunner
from lightning_distplug.training.late_stops import LateStops
from lightning_distplug.training.logged_values import LoggedValues
from lightning_distplug.training.micro_batches.pieces import MicroBatches, micro_batches_for
from lightning_distplug.training.micro_batches.refusals import warn_about_layers
from lightning_distplug.training.options import TrainingOptions
from lightning_distplug.training.pace.pace import Pace
from lightning_distplug.training.pace.stopwatch import COMPUTING
from lightning_distplug.training.resume.exact import ExactResuming
from lightning_distplug.training.resume.resuming import Resuming
from lightning_distplug.training.settings import require_same_settings
from lightning_distplug.training.step import Step


class Loop:
    """The methods stand in the order in which Lightning calls them. Each `yield` is Lightning's own work.

    Attributes:
        current: The record of the running step, or of the last one.
        is_in_step: Whether that step is running.
        runner: What runs that step, in automatic or manual optimisation.
        module_hooks: The module's hooks that the loop acts around.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        groups: Groups,
        signals: Signals,
        results: LocalResults,
        options: TrainingOptions,
        common_parameters: Callable[[], dict[str, Tensor]],
        unfrozen: Unfrozen,
    ) -> None:
        channel, data = Channel(groups.control), Channel(groups.data)
        self._trainer, self._channel, self._data = trainer, channel, data
        self._signals, self._results, self._options = signals, results, options
        self._guard = BackwardGuard(trainer, channel, groups.is_sharded)
        self._replicas = Replicas(trainer, channel, common_parameters)
        self._peers = Peers(groups.peers, trainer.strategy.root_device)
        self._random = RandomState(trainer.strategy.root_device)
        self.loaders = Loaders(trainer, channel, data, options)
        balance = self.loaders.exact.balance if self.loaders.exact is not None and options.balance else None
        self.pace = Pace(trainer.strategy.root_device, channel, balance)
        self._feed = Feed(trainer, channel, self.loaders, self.pace.stopwatch)
        self.decisions = Decisions(trainer, groups, signals, results, riders=[self.pace, self.loaders, unfrozen])
        unfrozen.in_open_round = functools.partial(self.decisions.listen_for, unfrozen)
        self.values = LoggedValues(trainer, groups, results)
        arguments = trainer, groups, options.exact, self.decisions, self._guard
        self._automatic = (ShardedAutomaticRunner if groups.is_sharded else AutomaticRunner)(*arguments)
        self._manual = (ShardedManualRunner if groups.is_sharded else ManualRunner)(*arguments)
        resuming = ExactResuming if options.exact_resume else Resuming
        self.resuming = resuming(trainer, channel, data, self.loaders, self.values, self._automatic)
        self.runner: StepRunner = self._automatic
        self.module_hooks: dict[str, Callable[[RunHook], Any]] = {
            "on_train_batch_end": self._on_train_batch_end,
            "on_validation_model_eval": self._on_validation_model_eval,
            "on_validation_epoch_end": self._on_validation_epoch_end,
            "on_train_epoch_end": self._on_train_epoch_end,
        }
        self.micro: MicroBatches | None = None
        self.current = Step.even(channel.size)
        self.is_fitting = self.is_in_step = False
        self._own_fetcher: Any = None  # Lightning's, if `training_step` takes `dataloader_iter` and fetches for itself
        self._in_step, self._in_epoch, self._in_fit = ExitStack(), ExitStack(), ExitStack()
        self._steps_in_fit = self._stand_ins_in_epoch = self._skips_in_epoch = 0

    # The fit, and the start of an epoch.

    @contextmanager
    def fit(self) -> Iterator[None]:
        with self._signals.deferred(), self._in_fit, self._in_epoch:
            require_same_settings(self._trainer, self.decisions)
            self.is_fitting = True
            self._in_fit.callback(setattr, self, "is_fitting", False)
            self._in_fit.callback(self.loaders.close)
            self._prepare_for_this_module()
            with self.resuming.fit():
                yield
                self.decisions.agree("the end of training")
                self._act_on_signals()

    def _prepare_for_this_module(self) -> None:
        trainer, fit = self._trainer, self._in_fit
        self.micro = micro_batches_for(trainer, self._results, self._options, fit)
        if self._options.exact and (self._channel.peers or self.runs_step_in_pieces):
            self.decisions.step_metrics.watch(fit)
        is_overridden = from_lightning(trainer, "utilities.model_helpers.is_overridden")
        if is_overridden("on_train_batch_start", trainer.lightning_module):  # this costs a second round in each step
            self.module_hooks["on_train_batch_start"] = self._on_train_batch_start
        self._finds_learning_rate = any(is_lightning(each, "_LRCallback") for each in trainer.callbacks)  # type: ignore[attr-defined]
        self._late_stops = LateStops(trainer, self._channel)
        self._watch_raw_calls = functools.cache(lambda: fit.enter_context(watching_raw_calls()))

    def after_train_start(self) -> None:
        self.decisions.agree("the start of training")

    @contextmanager
    def epoch_start_hooks(self, reload_loaders: Callable[[], None]) -> Iterator[None]:
        self.resuming.before_epoch()
        reload_loaders()
        with self.resuming.epoch_start_hooks():
            yield

    @contextmanager
    def starting_loaders(self) -> Iterator[bool]:
        """Yield whether the loaders must be started anew, where Lightning would go on with its iterator."""
        self.current = Step.even(self._channel.size)
        self._stand_ins_in_epoch = self._skips_in_epoch = 0
        self.values.start_epoch()
        self.decisions.agree("the start of an epoch")
        self.decisions.postpone_timed_validation()
        self._peers.align_random_state()
        if (exact := self.loaders.exact) is not None and (self._channel.peers or self.micro is not None):
            self._warn_about_layers()
            self._in_epoch.enter_context(exact.own_random_draws())
        self.resuming.before_loaders()
        self.loaders.start_epoch()
        with self.resuming.starting_loaders() as was_moved:
            yield was_moved or self.loaders.is_dealt

    def _warn_about_layers(self) -> None:
        if self.micro is None:
            warn_about_layers(self._trainer.lightning_module, None)
        elif self.micro.modules is not None and self._channel.peers:
            warn_about_layers(self._trainer.lightning_module, self.micro.modules.named)

    # One step.

    @contextmanager
    def step(self, fetcher: Any) -> Iterator[Any]:
        """Yield what Lightning is to fetch the step's batch from."""
        self._own_fetcher = fetcher if step_fetches_for_itself(fetcher) else None
        self._peers.align_random_state()
        self.resuming.before_step(reads_ahead=self._own_fetcher is None and fetcher.length is None)
        self.pace.start_step()
        try:
            with self._in_step:
                if self._own_fetcher is None:
                    yield AgreedFetcher(fetcher, self._fetch)
                else:
                    self._begin(Step.even(self._channel.size))
                    yield fetcher
            self.pace.end_step(self.current)
        finally:
            self.is_in_step = False

    def _fetch(self, fetcher: Any) -> tuple[Any, bool]:
        """Return this rank's batch, and whether it is the epoch's last. Raise `StopIteration` if no rank has one."""
        step, batch = self._feed.next_step(fetcher, previous=self.current)
        if self.micro is not None and step.pieces is not None and (exact := self.loaders.exact) is not None:
            self.micro.start_step(step.pieces, exact.order.seed_of_step(self._trainer.fit_loop.batch_idx + 1))
        self._begin(step)
        return batch, step.shares.is_last

    def _begin(self, step: Step) -> None:
        step.ends_epoch = self.current.ends_epoch
        self.current, self.is_in_step = step, True
        self.runner = self._automatic if self._trainer.lightning_module.automatic_optimization else self._manual
        self.runner.step = step
        self.decisions.logged_weight = step.samples if self._options.exact else None
        self._results.start_step(step.is_stand_in)
        if step.samples:
            self.values.tally.add_step(0, step.samples, is_own_share=not self.loaders.are_shared_out)
        elif step.shares.real_ranks:
            self._stand_in()
        if self.runner.sizes_differ:
            self._watch_raw_calls()  # torch's own `all_gather` would abort the process

    def _stand_in(self) -> None:
        """The rest of this step counts for nothing on this rank."""
        self._stand_ins_in_epoch += 1
        self.current.is_stand_in = True
        self._in_step.enter_context(self.runner.stand_ins.step())

    def _on_train_batch_start(self, run_hook: RunHook) -> int | None:
        """Ranks that go on do not wait to hear of one that ends the epoch. That one stands in for a last step."""
        step, leaves = self.current, bool(run_hook() == -1)
        if step.ends_epoch:
            return -1
        leavers = Round(self._channel, "on_train_batch_start", leaves)
        if any(leavers.notes()) if step.was_asked else leaves and all(leavers.notes()):
            return -1
        if leaves and not step.is_stand_in:
            self._stand_in()
        step.start_hook_round = leavers
        return None

    @property
    def runs_step_in_pieces(self) -> bool:
        """Whether `training_step` runs once for each micro-batch."""
        return self.micro is not None and self.micro.modules is None

    def micro_batches(self, first: Any) -> Iterator[tuple[Any, bool]]:
        """Yield each of this rank's micro-batches, and whether it is the last."""
        assert self.micro is not None
        return self.micro.each(first, self.runner)

    def run_training_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the module's `training_step`, inside DDP's forward pass. The runner then weighs the backward pass."""
        self.pace.stopwatch.switch(COMPUTING)
        runner = self.runner
        if self.micro is not None:
            training_step = functools.partial(self.micro.around, runner, training_step)
        else:
            self._peers.align_random_state()
        output = runner.run(training_step, *args, **kwargs)
        if self.current.random_at_fetch is not None and not runner.collective_count:
            # A resumed run may stand in on another batch, and must go on with the same draws.
            self._random.set(self.current.random_at_fetch)
        return output

    def run_backward(self, backward: Callable[[Tensor], Any], loss: Tensor) -> Any:
        step, runner = self.current, self.runner
        self.resuming.before_backward()
        with runner.in_backward():
            weighted = runner.before_backward(loss)
            if step.nothing_to_learn:  # some ranks may have no backward pass at all
                with getattr(self._trainer.strategy.model, "no_sync", nullcontext)():
                    result = backward(weighted)
            else:
                guarded = functools.partial(
                    self._guard.run, lambda: backward(weighted), loss, runner.collective_count > 0
                )
                result = self.pace.backward(weighted, guarded)
        if step.piece.is_last and runner is self._automatic:
            runner.after_backward()
            if self.micro is not None:
                self.micro.after_backward()
        return result

    def loss_over_ranks(self, own: Any) -> Any:
        """Return the running step's loss as one device would have it. All ranks call this."""
        return loss_over_ranks(self._data, own, self.runner.loss_weight, self._trainer.strategy.root_device)

    def outputs_for_hooks(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """The learning rate finder reads the loss there, and leaves out a collective on a rank that has none."""
        if not self._finds_learning_rate:
            return outputs
        loss = self.loss_over_ranks(outputs.get("loss"))
        return {**outputs, "loss": loss} if loss is not None and (self._options.exact or not outputs) else outputs

    def _on_train_batch_end(self, run_hook: RunHook) -> None:
        run_hook()
        step, own_fetcher = self.current, self._own_fetcher
        self._skips_in_epoch += step.skipped and not step.is_stand_in
        if self.micro is not None:
            self.micro.end_step()
        self._feed.end_step()
        if step.start_hook_round is not None:
            step.ends_epoch = any(step.start_hook_round.notes())
        # The fit's first step shows whether hooks log values. If they do not, later steps need no second round.
        if self._steps_in_fit and not self.decisions.verdict.hooks_log_late and own_fetcher is None:
            self.decisions.defer_logged_values()
            if self._late_stops.all_wish_to_stop():
                self.decisions.stop()
            return
        are_done = self.decisions.agree_after_hooks(own_fetcher is not None and own_fetcher.done)
        require_same(
            "The training data",
            {rank: "used up" if is_done else "not" for rank, is_done in enumerate(are_done)},
            "A step that takes `dataloader_iter` cannot stand in. Take `batch`, or give all ranks as many batches.",
        )

    # Between two steps.

    def before_validation(self) -> None:
        self.resuming.before_validation()

    def _on_validation_model_eval(self, run_hook: RunHook) -> None:
        run_hook()
        self.require_one_model()

    def _on_validation_epoch_end(self, run_hook: RunHook) -> None:
        run_hook()
        self.resuming.after_validation()

    def after_step(self, validated: bool) -> None:
        self._steps_in_fit += 1
        self.resuming.after_step()
        if is_power_of_ten(self._steps_in_fit):
            self.require_one_model()
        if validated:
            self.decisions.agree("the end of validation")
        # A checkpoint that is saved here resumes with the next batch, and lacks no gradients.
        if self.decisions.verdict.signals and not epoch_is_over(self._trainer) and not is_accumulating(self._trainer):
            self._act_on_signals()

    # The end of an epoch.

    @contextmanager
    def epoch_end(self) -> Iterator[None]:
        self.resuming.after_steps()
        self.loaders.end_epoch()
        self._in_epoch.close()
        self._feed.end_step()
        self._late_stops.finish()
        own = self._stand_ins_in_epoch, self._skips_in_epoch
        stand_ins, skips = zip(*self.decisions.agree("the end of an epoch", own), strict=True)
        if any(stand_ins) or any(skips):
            forget_results(self._trainer.lightning_module)  # a rank with a cached result would miss a metric's sync
            self._tell_of_uneven_epoch(list(stand_ins), list(skips))
        self.require_one_model()
        self.values.end_steps(self.runner.has_made_collectives)
        yield
        self.values.end_epoch()
        self.resuming.after_epoch()
        self.decisions.agree("the last hook of an epoch")
        self._act_on_signals()

    def _tell_of_uneven_epoch(self, stand_ins: list[int], skips: list[int]) -> None:
        if self._channel.peers:
            with tqdm.external_write_mode():  # or the line would start at the end of the progress bar
                rank_zero_info(
                    f"Epoch {self._trainer.current_epoch} was uneven. By rank, stand-in steps: {stand_ins}; "
                    f"skipped steps: {skips}."
                )

    def _on_train_epoch_end(self, run_hook: RunHook) -> None:
        with self.resuming.module_epoch_end():
            run_hook()
            self.values.merge()

    # At several points.

    def require_one_model(self, call: str = "the comparison of the ranks' weights") -> None:
        if self._trainer.interrupted:  # the other ranks may be gone
            return
        self._automatic.weighing.items.require_counts()
        if self._channel.peers:
            self._replicas.compare(call)

    def _act_on_signals(self) -> None:
        if signals := self.decisions.take_signals():
            if signals & TERMINATE:
                self.resuming.before_sigterm()
            self._signals.act(signals)
