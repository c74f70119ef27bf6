"""Lightning's fit and epoch loops, calling `training/loop.py` at the points where ranks must agree."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol

import lightning.pytorch as pl

from lightning_distplug.compat.fit_loaders import over_passes
from lightning_distplug.compat.loops import LOOPS
from lightning_distplug.compat.namespaces import extended

if TYPE_CHECKING:
    from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
else:
    _FitLoop = _TrainingEpochLoop = object  # `extended` supplies the loop's own class


class FitObserver(Protocol):
    """`training/loop.py` describes each member."""

    decisions: Any
    loaders: Any

    def fit(self) -> AbstractContextManager[None]: ...
    def after_train_start(self) -> None: ...
    def epoch_start_hooks(self, reload_loaders: Callable[[], None]) -> AbstractContextManager[None]: ...
    def starting_loaders(self) -> AbstractContextManager[bool]: ...
    def step(self, fetcher: Any) -> AbstractContextManager[Any]: ...
    def before_validation(self) -> None: ...
    def after_step(self, validated: bool) -> None: ...
    def epoch_end(self) -> AbstractContextManager[None]: ...


def _as_agreed(trainer: pl.Trainer, observer: FitObserver) -> AbstractContextManager[None]:
    """Hide a wish to stop that the other ranks have not heard of yet."""
    agreed = observer.decisions.verdict.should_stop
    return nullcontext() if trainer.should_stop == agreed else LOOPS.assign(trainer, "should_stop", agreed)


class _ObservedFitLoop(_FitLoop):
    observer: FitObserver

    @property
    def done(self) -> bool:
        with _as_agreed(self.trainer, self.observer):
            return super().done

    def run(self) -> None:
        with self.observer.fit():
            super().run()

    def on_run_start(self) -> None:
        super().on_run_start()
        self.observer.after_train_start()

    def on_advance_start(self) -> None:
        with self.observer.epoch_start_hooks(self.setup_data):
            super().on_advance_start()

    def on_advance_end(self) -> None:
        with self.observer.epoch_end():
            super().on_advance_end()


class _ObservedEpochLoop(_TrainingEpochLoop):
    observer: FitObserver
    _validates = False

    @property
    def done(self) -> bool:
        with _as_agreed(self.trainer, self.observer):
            return super().done

    def on_run_start(self, data_fetcher: Any) -> None:
        combined = data_fetcher.combined_loader
        with self.observer.starting_loaders() as needs_new_iterator, over_passes(combined, self.observer.loaders):
            before = combined._iterator
            super().on_run_start(data_fetcher)
            if needs_new_iterator and combined._iterator is before:
                iter(data_fetcher)
                data_fetcher.fetched += self.batch_progress.current.ready

    def _broadcast_sigterm_tensor(self) -> None:
        """Signals travel with the step's round, for which the host need not wait for the device."""

    def advance(self, data_fetcher: Any) -> None:
        with self.observer.step(data_fetcher) as fetcher:
            super().advance(fetcher)

    def on_advance_end(self, data_fetcher: Any) -> None:
        self._validates = False
        super().on_advance_end(data_fetcher)
        self.observer.after_step(self._validates)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        trainer: Any = self.trainer
        with _as_agreed(trainer, self.observer):
            if getattr(trainer, "_val_check_time_interval", None) is None:
                self._validates = super()._should_check_val_fx(data_fetcher)
            else:  # each rank's own clock would have it validate alone
                due = self.observer.decisions.verdict.validation_is_due or self.val_loop.restarted_mid_evaluation
                with LOOPS.set(trainer, "_last_val_time", -math.inf if due else math.inf):
                    self._validates = super()._should_check_val_fx(data_fetcher)
        if self._validates:
            self.observer.before_validation()
        return self._validates


@contextmanager
def observing_fit(trainer: pl.Trainer, observer: FitObserver) -> Iterator[None]:
    """The loops stay the same objects, with their progress."""
    mixins: list[tuple[Any, Any]] = [
        (trainer.fit_loop, _ObservedFitLoop),
        (trainer.fit_loop.epoch_loop, _ObservedEpochLoop),
    ]
    with ExitStack() as stack:
        for loop, mixin in mixins:
            stack.enter_context(LOOPS.set(loop, "__class__", extended(type(loop), mixin)))
            stack.enter_context(LOOPS.set(loop, "observer", observer))
        yield
