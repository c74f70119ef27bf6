"""`exact_resume=True`: keep track of a fit's place, store it, and go on from it as the unbroken run would."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from lightning_distplug.compat.resuming import stamp_of
from lightning_distplug.training.resume.pending import PendingResume
from lightning_distplug.training.resume.places import EPOCH_END, START_HOOKS, STEP, STEP_END, VALIDATION, Places
from lightning_distplug.training.resume.resuming import Resuming
from lightning_distplug.training.resume.start_hooks import stored_state_kept


class ExactResuming(Resuming):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._places = Places(
            self._trainer, self._channel, self._data, self._loaders, self._values, self._runner.state_dict
        )
        self._pending: PendingResume | None = None
        self._was_given_up = False  # a place whose checkpoint was edited, after its loaders were held back

    def state_dict(self, checkpoint: dict[str, Any], is_fitting: bool) -> dict[str, Any]:
        state = super().state_dict(checkpoint, is_fitting)
        if (place := self._place(is_fitting)) is not None:
            state["place"] = {**place, "stamp": stamp_of(self._trainer)}
        return state

    def _place(self, is_fitting: bool) -> dict[str, Any] | None:
        if self._pending is not None:  # nothing has happened since it was loaded
            return self._pending.saved
        if not self._loaders.passes or not (is_fitting or self._places.has_started):
            return None
        return self._places.state(together=is_fitting and not self._trainer.interrupted)

    def load_state_dict(self, state: dict[str, Any], checkpoint: dict[str, Any], is_fitting: bool) -> None:
        if is_fitting or state.get("place") is None:
            self._pending, self._loaders.is_held = None, False
            super().load_state_dict(state, checkpoint, is_fitting)
            return
        self._load_order(state)
        self._pending = PendingResume(
            state["place"], self._trainer, self._channel, self._data, self._loaders, self._places
        )
        self._loaders.hold(self._pending.known_splits)

    @property
    def goes_on_in_epoch(self) -> bool:
        return self._pending is not None and self._pending.is_in_epoch

    @contextmanager
    def fit(self) -> Iterator[None]:
        with ExitStack() as until_end:
            self._places.start_fit()
            if self._pending is not None and self._pending.fits:
                self._pending.start(until_end)
            elif self._pending is not None:
                self._pending, self._was_given_up = None, True
                self._loaders.release()
            yield
            self._places.gather_at_end()

    @contextmanager
    def setting_up_loaders(self) -> Iterator[None]:
        with self._pending.setting_up() if self._pending is not None and self._loaders.is_held else nullcontext():
            self._places.at_setup = self._trainer.current_epoch, self._places.random.get()
            yield

    def before_epoch(self) -> None:
        if self._pending is not None:
            self._pending.before_epoch()
        self._places.enter(START_HOOKS, holds=True)

    def epoch_start_hooks(self) -> AbstractContextManager[None]:
        self._places.at_hooks = self._places.random.get()
        return stored_state_kept(self._trainer) if self.goes_on_in_epoch else nullcontext()

    def before_loaders(self) -> None:
        self.has_had_no_step = self.goes_on_in_epoch
        if self._pending is None:
            super().before_loaders()
        if not self.goes_on_in_epoch:
            self._places.sample_offset = 0

    @contextmanager
    def starting_loaders(self) -> Iterator[bool]:
        with nullcontext() if self._pending is None else self._pending.starting_loaders():
            yield self._pending is not None or self._was_given_up
        self._was_given_up = False
        self._places.start_steps()

    def unfinished_step(self) -> tuple[bool, bool]:
        pending, self._pending = self._pending, None
        if pending is None or not pending.is_in_epoch:
            return False, False
        self._values.go_on_from([each["logged"] for each in pending.saved["ranks"]])
        if "accumulation" in pending.saved:
            self._runner.load_state_dict(pending.saved["accumulation"])
        if pending.stage != STEP:
            self._places.enter(pending.stage)
        return pending.stage != STEP, pending.stage == VALIDATION

    def before_step(self, reads_ahead: bool) -> None:
        self._places.before_fetch(reads_ahead)

    def after_fetch(self) -> None:
        self.has_had_no_step = False

    def before_validation(self) -> None:
        self._places.enter(VALIDATION, holds=True)
        if self._trainer.world_size > 1:  # validation acts on signals too
            self.before_signals()

    def in_validation(self) -> None:
        self._places.has_validated = True

    def after_validation(self) -> None:
        self._places.enter(STEP_END)

    def after_step(self) -> None:
        self._places.enter(STEP)

    def after_steps(self) -> None:
        self._places.end_steps()

    @contextmanager
    def module_epoch_end(self) -> Iterator[None]:
        self._places.end_epoch(EPOCH_END)
        yield
        self._places.note_epoch_values()

    def after_epoch(self) -> None:
        self._places.end_epoch(START_HOOKS)

    def before_signals(self) -> None:
        self._places.gather_ahead()
