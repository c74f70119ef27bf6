"""`exact_resume=True`: keep track of a fit's place, store it, and go on from it as the unbroken run would."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from lightning_distplug.collectives.agreement import share
from lightning_distplug.compat import hook_calls
from lightning_distplug.compat.resuming import counters_of, monitored_values, plateau_schedulers_only_if, stamp_of
from lightning_distplug.training.resume.checkpoint import (
    EPOCH_END,
    START_HOOKS,
    STEP,
    STEP_END,
    VALIDATION,
    StoredPlace,
    place_in,
)
from lightning_distplug.training.resume.hooks import Hooks
from lightning_distplug.training.resume.pending import PendingResume
from lightning_distplug.training.resume.places import Places
from lightning_distplug.training.resume.resuming import Resuming
from lightning_distplug.training.resume.saving import Saving
from lightning_distplug.training.resume.scores import Scores
from lightning_distplug.training.resume.start_hooks import stored_state_kept
from lightning_distplug.training.resume.stops import stop_settings


class ExactResuming(Resuming):
    """Passes each point of the loop to `Places`, and until a resumed fit has found its place, to `PendingResume`."""

    hooks: Hooks

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        trainer, loaders = self._trainer, self._loaders
        self._scores = Scores(trainer, self._values)
        self.hooks = Hooks(trainer, self._scores)
        self._places = Places(trainer, loaders, self._scores, self.hooks)
        self._trackers = self._places, self._scores, self.hooks
        self._saving = Saving(trainer, self._channel, self._data, loaders, self._runner, *self._trackers)
        self._pending: PendingResume | None = None
        self._was_given_up = False  # whether a loaded place turned out to belong to a checkpoint that was edited
        self._gathered: StoredPlace | None = None  # while the ranks could still talk, for a save when they cannot
        self._has_started_loaders = False
        self._orders_are_known = True  # whether one rank's random state says in which order all ranks read
        self._resumed_at: int | None = None  # the fit's count of batches
        self._left_at_epoch_end: list[str] | None = None
        self._in_epoch_end = ExitStack()

    # Checkpoints.

    def state_dict(self, checkpoint: dict[str, Any], is_fitting: bool) -> dict[str, Any]:
        state = super().state_dict(checkpoint, is_fitting)
        if (place := self._place_to_store(is_fitting)) is not None:
            state.update(seed=self._seed, place={**place, "stamp": stamp_of(self._trainer)})
        return state

    def _place_to_store(self, is_fitting: bool) -> StoredPlace | None:
        if self._pending is not None:
            return self._pending.to_store()
        if not self._loaders.passes or not (is_fitting or self._has_started_loaders):
            return None
        if is_fitting and not self._trainer.interrupted:
            return self._saving.together()
        if self._has_all_parts or (self._gathered is not None and not self._trainer.interrupted):
            return self._gathered
        return self._saving.alone() if self._channel.peers else self._saving.together()

    @property
    def _has_all_parts(self) -> bool:
        return self._gathered is not None and self._channel.me == 0

    def why_not_save_alone(self) -> str | None:
        if not self._channel.peers or self._pending is not None or self._has_all_parts or not self._loaders.passes:
            return None
        place = self._places.without_gradients()
        positions = zip(place.reading.positions, self._loaders.are_split, strict=False)
        if any(position.state is not None and not is_split for position, is_split in positions):
            return "each rank's training loader has a state of its own"
        if not self._orders_are_known and not all(position.ended for position in place.reading.positions):
            return "the ranks' random states differ, and the order of their training data may depend on them"
        return None

    def load_state_dict(self, state: dict[str, Any], checkpoint: dict[str, Any], is_fitting: bool) -> None:
        self._note_stop_settings()
        if is_fitting or "place" not in state:  # Lightning's tuner loads checkpoints inside a fit
            self._pending, self._loaders.is_held = None, False
            super().load_state_dict(state, checkpoint, is_fitting)
            return
        place, has_same_seed = place_in(state), self._load_seed_and_order(state)
        self._pending = PendingResume(
            place, has_same_seed, self._trainer, self._channel, self._data, self._loaders, *self._trackers
        )
        self._loaders.hold(self._pending.known_splits)

    def _note_stop_settings(self) -> None:
        self._saving.stop_settings = self._saving.stop_settings or stop_settings(self._trainer)

    # The start of the fit, and of an epoch.

    @property
    def goes_on_in_epoch(self) -> bool:
        return self._pending is not None and self._pending.is_in_epoch

    @property
    def must_end_epoch(self) -> bool:
        return self._pending is not None and self._pending.must_end_epoch

    @contextmanager
    def fit(self) -> Iterator[None]:
        with ExitStack() as until_end, self._in_epoch_end:
            self._note_stop_settings()
            self._places.start_fit(until_end)
            self.hooks.move_on()
            if self._pending is not None and self._pending.saved["stamp"] == stamp_of(self._trainer):
                self._pending.start(until_end, self._saving.stop_settings)
            elif self._pending is not None:
                self._pending, self._was_given_up = None, True
                self._loaders.release()
            yield
            if self._pending is None:
                self._gathered = self._saving.together()

    @contextmanager
    def setting_up_loaders(self) -> Iterator[None]:
        pending = self._pending if self._loaders.is_held else None
        with nullcontext() if pending is None else pending.setting_up_loaders():
            self._places.note(setup_epoch=self._trainer.current_epoch, at_setup=self._places.random.get())
            yield

    def before_epoch(self) -> None:
        if self._pending is not None:
            self._pending.before_epoch()
        self._places.before_epoch()

    def epoch_start_hooks(self) -> AbstractContextManager[None]:
        self._places.note(at_hooks=self._places.random.get(), sample_offset=0)
        return stored_state_kept(self._trainer) if self.goes_on_in_epoch else nullcontext()

    def before_loaders(self) -> None:
        if self._pending is None:
            super().before_loaders()

    @contextmanager
    def starting_loaders(self) -> Iterator[bool]:
        with nullcontext() if self._pending is None else self._pending.starting_loaders():
            yield self._pending is not None or self._was_given_up
        self._was_given_up, self._has_started_loaders = False, True
        self._compare_orders()
        self._enter(STEP)

    def _compare_orders(self) -> None:
        """After a failure it is too late to ask whether the other ranks drew their order from the same state."""
        loaders = self._loaders
        if self._channel.peers and not loaders.is_dealt:
            passes = zip(loaders.plain, loaders.are_split, strict=True)
            own = [None if each.has_fixed_order or is_split else each.random.checksums() for each, is_split in passes]
            self._orders_are_known = all(theirs == own for theirs in share(self._channel, "the loaders' start", own))

    def unfinished_step(self) -> tuple[bool, bool]:
        pending, self._pending = self._pending, None
        if pending is None or not pending.is_in_epoch:
            return False, False
        stage, accumulation = pending.saved["stage"], pending.saved["accumulation"]
        self._resumed_at, self._left_at_epoch_end = counters_of(self._trainer).total_batches, pending.left_at_epoch_end
        if accumulation is not None:
            self._runner.load_state_dict(dict(accumulation))
        self._enter(stage)
        pending.finish_validation_hook()
        return stage != STEP, stage == VALIDATION

    # Steps and validations.

    def _enter(self, stage: Any) -> None:
        self._gathered = None
        self._places.enter(stage)
        self.hooks.move_on()

    def before_step(self, reads_ahead: bool) -> None:
        self._places.before_step(reads_ahead)

    def before_backward(self) -> None:
        self._places.gradients.before_backward()

    def before_validation(self) -> None:
        self.hooks.move_on()
        self._places.before_validation()
        if self._channel.peers:  # a validation acts on SIGTERM by itself
            self.before_sigterm()

    def after_validation(self) -> None:
        self._places.note(has_validated=True)
        if self._places.stage == VALIDATION:  # and this is not the sanity check
            self._enter(STEP_END)

    def after_step(self) -> None:
        self._enter(STEP)

    def before_sigterm(self) -> None:
        if self._pending is None:
            self._gathered = self._saving.together()

    # The end of an epoch.

    def after_steps(self) -> None:
        self.hooks.move_on()
        self._places.after_steps()
        self._scores.end_steps()
        if self._resumed_at == counters_of(self._trainer).total_batches:  # no step has run since the resume
            self.hooks.go_on(hook_calls.EPOCH_END, self._left_at_epoch_end)
            self._in_epoch_end.enter_context(plateau_schedulers_only_if(self._trainer, self._scores.has_value))
            if self._left_at_epoch_end is None:
                self._scores.distrust_epoch_end_values()
        self._resumed_at = None

    @contextmanager
    def module_epoch_end(self) -> Iterator[None]:
        self._places.enter(EPOCH_END)
        try:
            yield
        except BaseException:
            self._places.enter(STEP)  # a checkpoint that is saved for this error has the hook run again
            raise
        # Lightning computes the epoch's values only when asked, which one rank cannot do after a failure.
        monitored_values(self._trainer).update(self._trainer.callback_metrics)

    def after_epoch(self) -> None:
        self._in_epoch_end.close()
        if self.hooks.was_cut_short:
            self._scores.reset_restored()
        self._scores.end_epoch()
        self._enter(START_HOOKS)
