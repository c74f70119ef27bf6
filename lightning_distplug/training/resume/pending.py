"""Go on from a checkpoint's place, as the unbroken run would. The methods stand in the order of their calls."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn

from lightning_distplug.collectives.agreement import share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat import hook_calls, resuming
from lightning_distplug.compat.loaders import is_indexed, with_own_generator
from lightning_distplug.compat.resumed_scores import log_row
from lightning_distplug.compat.resuming import Counters
from lightning_distplug.compat.training_loops import forget_loader_states
from lightning_distplug.training.feeding.loaders import Loaders
from lightning_distplug.training.resume.checkpoint import EPOCH_END, START_HOOKS, STEP, RankPart, StoredPlace
from lightning_distplug.training.resume.gradients import restore_gradients
from lightning_distplug.training.resume.hooks import MODULE, Hooks
from lightning_distplug.training.resume.loader_plan import CALL, LIGHTNINGS_WAY, LoaderPlan, are_alike, part_of
from lightning_distplug.training.resume.places import Places
from lightning_distplug.training.resume.scores import Scores
from lightning_distplug.training.resume.stops import load_schedule_states, warn_of_changed_tensors


class PendingResume:
    """One checkpoint's place, from its loading until the first epoch's steps start.

    Args:
        restores_random: False if this launch has a new seed, which then decides all that is random.

    Attributes:
        saved: The place, less what has been caught up on since. A checkpoint that is saved meanwhile stores this.
        must_end_epoch: Whether the fit has reached its end, but not the validation and hooks behind its last step.
    """

    def __init__(
        self,
        saved: StoredPlace,
        restores_random: bool,
        trainer: pl.Trainer,
        channel: Channel,
        data: Channel,
        loaders: Loaders,
        places: Places,
        scores: Scores,
        hooks: Hooks,
    ) -> None:
        self.saved, self._restores_random = saved.copy(), restores_random
        self._trainer, self._channel, self._data, self._loaders = trainer, channel, data, loaders
        self._places, self._scores, self._hooks = places, scores, hooks
        self._has_same_ranks = tuple(saved["rank_count"]) == (channel.size, data.size)
        self.must_end_epoch = False

    @property
    def is_in_epoch(self) -> bool:
        return self.saved["stage"] != START_HOOKS

    @property
    def _counters(self) -> Counters:
        return Counters(*self.saved["counters"])  # type: ignore[arg-type]

    @property
    def known_splits(self) -> list[bool] | None:
        """Which streams the checkpoint's run split, if that shows what the user wants."""
        had_a_choice = self.saved["rank_count"][1] > 1 or self._has_same_ranks
        return self.saved["are_split"] if had_a_choice and self._counters.total_batches else None

    def to_store(self) -> StoredPlace:
        place, hook = self.saved.copy(), self.saved["hook"]
        if hook is not None and self._hooks.name == hook["name"]:
            place["hook"] = {**hook, "left": self._hooks.left()}
        return place

    @functools.cached_property
    def _random_source(self) -> RankPart | None:
        """The stored rank whose random states this one takes. Ranks that are seeded alike stay alike."""
        if not self._restores_random:
            return None
        has_all_ranks = self._has_same_ranks and len(self.saved["ranks"]) == self._channel.size
        if not has_all_ranks and are_alike(self._channel, self._places.random.checksums()):
            return self.saved["ranks"][0]
        return part_of(self.saved, self._channel.me)

    def _restore_random(self, source: Any, moment: str) -> None:
        if source is not None:
            with _taking_up("random state"):
                self._places.random.set(source[moment])

    @contextmanager
    def setting_up_loaders(self) -> Iterator[None]:
        """Make the loaders in the epoch and the random state in which they were made."""
        forget_loader_states(self._trainer)
        with ExitStack() as stack:
            stack.enter_context(resuming.as_in_epoch(self._trainer, self.saved["setup_epoch"]))
            if self._random_source is not None:
                stack.enter_context(self._places.random.kept())
                self._restore_random(self._random_source, "at_setup")
            yield

    # The start of the fit, before `on_train_start`.

    def start(self, fit: ExitStack, stop_settings: str) -> None:
        trainer, saved = self._trainer, self.saved
        trainer.fit_loop.setup_data()
        self._set_up_validation(fit)
        for name, parameter in trainer.lightning_module.named_parameters():
            parameter.requires_grad_(saved["requires_grad"].get(name, parameter.requires_grad))
        self._scores.restore_epoch_end_names(saved["epoch_end_names"])
        self._call_monitors_that_were_left(stop_settings)
        self._restore_monitored(saved["monitored"])
        if saved["logger_row"]:
            log_row(trainer, saved["logger_row"], is_of_epoch=saved["stage"] == EPOCH_END)
            saved["logger_row"] = {}
        resuming.set_counters(trainer, self._counters)
        if saved["stage"] == EPOCH_END:
            self._end_stored_epoch()
        self._plan = LoaderPlan(saved, trainer, self._channel, self._data, self._loaders, self._restores_random)
        resuming.set_counters(trainer, self._plan.counters)
        self._keep_early_stop(stop_settings)
        is_at_end = self._hooks.has_stopped_early or trainer.global_step == trainer.max_steps
        is_epoch_allowed = trainer.max_epochs in (None, -1) or trainer.current_epoch < trainer.max_epochs  # type: ignore[operator]
        self.must_end_epoch = is_at_end and is_epoch_allowed and self.is_in_epoch and saved["before_stop"] is None

    def _set_up_validation(self, fit: ExitStack) -> None:
        """The unbroken run has its persistent workers already, and draws no further seed for them."""
        has_validated = self.saved["has_validated"]
        self._places.note(has_validated=has_validated)
        # `ModelCheckpoint` goes by the number of validation batches.
        loaders = resuming.validation_loaders(self._trainer) if has_validated or self.saved["hook"] else []
        for loader in loaders:
            if has_validated and getattr(loader, "persistent_workers", False) and loader.generator is None:
                fit.enter_context(with_own_generator(loader))

    def _restore_monitored(self, values: dict[str, Any]) -> None:
        device, monitored = self._trainer.strategy.root_device, resuming.monitored_values(self._trainer)
        monitored.update({name: value.to(device) for name, value in values.items()})

    def _call_monitors_that_were_left(self, stop_settings: str) -> None:
        """Lightning's counters are still as it restored them, so these callbacks find the moment that they missed."""
        trainer, saved, hook = self._trainer, self.saved, self.saved["hook"]
        if hook is None or (hook["name"] == hook_calls.EPOCH_END and MODULE in hook["left"]):
            return  # at an epoch's end they come after the module, whose hook needs the epoch's start hooks
        self._restore_monitored(hook["monitored"])
        self._hooks.go_on(hook["name"], hook["left"])
        hook_calls.call_monitors(self._hooks, trainer, hook["name"])
        saved["hook"] = {**hook, "left": left} if (left := self._hooks.left()) else None
        self._hooks.move_on()
        if self._hooks.has_stopped_early and saved["before_stop"] is None:
            saved["stopped_early"] = stop_settings
        elif self._hooks.has_stopped_early:  # in a check that the unbroken run does not make
            trainer.should_stop = self._hooks.has_stopped_early = False

    def _end_stored_epoch(self) -> None:
        """Plateau schedulers step after an epoch's last hook, and so after its checkpoint."""
        trainer, counters = self._trainer, self._counters
        if resuming.had_all_batches(trainer):
            with resuming.plateau_schedulers_only_if(trainer, self._scores.has_value):
                resuming.step_plateau_schedulers(trainer)
        self.saved["stage"], self.saved["counters"] = START_HOOKS, list(counters._replace(epoch=counters.epoch + 1))

    def _keep_early_stop(self, stop_settings: str) -> None:
        """Other limits, criteria, data or another seed say that the user wants more than the same run again."""
        is_same_run = self._restores_random and not self._plan.has_other_data
        if self.saved["stopped_early"] == stop_settings and is_same_run:
            self._trainer.should_stop = self._hooks.has_stopped_early = True
            rank_zero_warn(
                "`EarlyStopping` has ended the checkpoint's fit, so it stays ended. To train on, change `max_epochs` "
                "or `max_steps`, or leave the callback out."
            )

    # The first epoch.

    def before_epoch(self) -> None:
        """Called before the start hooks, which run again if the epoch is one that the checkpoint stopped in."""
        loaders, saved, self.must_end_epoch = self._loaders, self.saved, False
        loaders.release()
        self._passes = loaders.plain
        for each, how in zip(self._passes, self._plan.continuations, strict=False):
            with _taking_up("state of the training loader"):
                each.restore(how, self.is_in_epoch)
        for each, states in zip(loaders.passes, saved["ranks"][0]["private"], strict=False):
            if hasattr(each, "private") and states is not None and self._restores_random:
                each.private.states = states
        self._restore_random(self._random_source, "at_hooks" if self.is_in_epoch else "random")
        load_schedule_states(self._trainer, saved["before_stop"] or {})
        warn_of_changed_tensors(saved["changed_after_stop"])
        if not self.is_in_epoch:
            self._restore_metrics_and_gradients()

    @contextmanager
    def starting_loaders(self) -> Iterator[None]:
        source = self._random_source if self.is_in_epoch else None
        if source is not None and self._loaders.exact is not None:  # each rank then has noise of its own
            source = part_of(self.saved, self._channel.me)
        self._restore_random(source, "at_fetch")
        if self._passes == self._loaders.plain:  # and they have not been loaded anew for this epoch
            for each, how in zip(self._passes, self._plan.continuations, strict=False):
                with nullcontext() if how.at.state is None else _taking_up("state of the training loader"):
                    each.go_on(how, functools.partial(self._may_skip, each.loader))
        yield
        self._restore_random(source, "random")
        if self.is_in_epoch:
            self._places.note(sample_offset=self._plan.sample_offset)
            self._restore_metrics_and_gradients()
            self._scores.restore_logged(self.saved["ranks"])

    def _may_skip(self, loader: Any, starts_as_stored: bool | None) -> bool:
        """A rank whose own first batch the checkpoint lacks goes by the ranks that can compare theirs."""
        verdicts = [verdict for verdict in share(self._channel, CALL, starts_as_stored) if verdict is not None]
        if not all(verdicts):
            rank_zero_warn(
                "The training loader starts otherwise than in the checkpoint's run, so no batches are skipped, and it "
                "goes on from its own start, as under Lightning. That is right for a loader that finds its own place, "
                "and for new data. If it should repeat its order, have that follow from a seed and "
                "`trainer.current_epoch`, or give it `state_dict` and `load_state_dict` under a `StatefulDataLoader`."
            )
        if starts_as_stored is not None:
            return starts_as_stored
        # No rank can compare if a DistributedSampler is dealt anew, or if the loader is torchdata's, which skips too.
        return all(verdicts) if verdicts else is_indexed(loader)

    def _restore_metrics_and_gradients(self) -> None:
        saved, parts = self.saved, self.saved["ranks"]
        if self._has_same_ranks:
            self._scores.restore_metrics(parts, self._channel.me, self._channel.size)
        else:  # tensor-parallel peers hold the same states, which count once
            peers = saved["rank_count"][0] // saved["rank_count"][1]
            self._scores.restore_metrics(parts[::peers], self._data.me, self._data.size)
        if saved["lacks_scores"] and self.is_in_epoch:
            self._scores.note_lost_states()
            rank_zero_warn(
                "The checkpoint was saved after an exception or inside a step, where the scores so far cannot be "
                "stored. This epoch's logged values and metrics cover only the steps after the resume."
            )
        restore_gradients(self._trainer.lightning_module, saved["gradients"])

    def finish_validation_hook(self) -> None:
        """`ModelCheckpoint` saves ahead of the module's `on_validation_end`, which may step a scheduler."""
        hook = self.saved["hook"]
        if hook is not None and hook["name"] == hook_calls.VALIDATION_END and self.saved["before_stop"] is None:
            self._hooks.go_on(hook["name"], hook["left"])
            self._trainer.validating = True
            hook_calls.call_module(self._trainer, hook["name"])
            self._trainer.training = True
            if self._hooks.was_cut_short:
                self._scores.reset_restored(hook["validation_metrics"])

    @property
    def left_at_epoch_end(self) -> list[str] | None:
        """Whom `on_train_epoch_end` has yet to reach, if the checkpoint was saved in it."""
        hook, saved = self.saved["hook"], self.saved
        was_in_hook = hook is not None and hook["name"] == hook_calls.EPOCH_END
        return (
            hook["left"] if hook and was_in_hook and saved["stage"] == STEP and saved["before_stop"] is None else None
        )


@contextmanager
def _taking_up(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RuntimeError(
            f"The checkpoint's {what} does not fit this run ({type(error).__name__}: {error}). {LIGHTNINGS_WAY}."
        ) from error
