"""The counters of Lightning's fit loops. With these set, a resumed epoch needs none of its restart logic."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import lightning.pytorch as pl
from torch import Tensor

from lightning_distplug.compat.loops import LOOPS
from lightning_distplug.compat.namespaces import extended, from_lightning

if TYPE_CHECKING:
    from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
else:
    _FitLoop = _TrainingEpochLoop = object  # `extended` supplies the loop's own class


class ResumeObserver(Protocol):
    """`training/resume/resuming.py` describes each member."""

    @property
    def goes_on_in_epoch(self) -> bool: ...
    @property
    def must_end_epoch(self) -> bool: ...
    def unfinished_step(self) -> tuple[bool, bool]: ...


class _ResumedFitLoop(_FitLoop):
    resuming: ResumeObserver

    @property
    def done(self) -> bool:
        return not self.resuming.must_end_epoch and super().done


class _ResumedEpochLoop(_TrainingEpochLoop):
    resuming: ResumeObserver
    finds_its_place: Callable[[], bool]  # in the data, after Lightning's own resume
    _may_validate = True

    def reset(self) -> None:
        if self.resuming.goes_on_in_epoch:
            return None
        if not (self.restarting and self.finds_its_place()):
            return super().reset()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        super().on_run_start(data_fetcher)
        is_unfinished, may_validate = self.resuming.unfinished_step()
        if is_unfinished:
            with LOOPS.assign(self, "_may_validate", may_validate):
                self.on_advance_end(data_fetcher)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self._may_validate and super()._should_check_val_fx(data_fetcher)


@contextmanager
def resuming_epochs(
    trainer: pl.Trainer, resuming: ResumeObserver, finds_its_place: Callable[[], bool]
) -> Iterator[None]:
    fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    with (
        LOOPS.set(fit_loop, "__class__", extended(type(fit_loop), _ResumedFitLoop)),
        LOOPS.set(fit_loop, "resuming", resuming),
        LOOPS.set(loop, "__class__", extended(type(loop), _ResumedEpochLoop)),
        LOOPS.set(loop, "resuming", resuming),
        LOOPS.set(loop, "finds_its_place", finds_its_place),
    ):
        yield


class Counters(NamedTuple):
    """Checkpoints store these in this order."""

    epoch: int
    batches: int  # that this epoch has fetched
    total_batches: int
    logger_step: int
    is_last_batch: bool


def counters_of(trainer: pl.Trainer) -> Counters:
    loop = trainer.fit_loop.epoch_loop
    progress = loop.batch_progress
    return Counters(
        trainer.current_epoch,
        progress.current.ready,
        progress.total.ready,
        loop._batches_that_stepped,
        bool(progress.is_last_batch),
    )


def stamp_of(trainer: pl.Trainer) -> list[int]:
    """Return numbers that Lightning restores, and that change if someone edits a checkpoint's progress."""
    epochs = trainer.fit_loop.epoch_progress
    return [epochs.current.started, epochs.current.completed, counters_of(trainer).total_batches]  # type: ignore[attr-defined]


def set_counters(trainer: pl.Trainer, counters: Counters) -> None:
    """The loops then go on as if they had never stopped, from before that epoch's start hooks."""
    fit_loop = trainer.fit_loop
    loop = fit_loop.epoch_loop
    for tracker, count in (
        (fit_loop.epoch_progress.total, counters.epoch),
        (fit_loop.epoch_progress.current, counters.epoch),
        (loop.batch_progress.total, counters.total_batches),
        (loop.batch_progress.current, counters.batches),
    ):
        vars(tracker).update(dict.fromkeys(vars(tracker), count))
    loop._batches_that_stepped, loop.batch_progress.is_last_batch = counters.logger_step, counters.is_last_batch
    loop.val_loop.batch_progress.reset()
    fit_loop._combined_loader_states_to_load = []
    for each in (fit_loop, loop, loop.val_loop, loop.automatic_optimization, loop.manual_optimization):
        vars(each).update(_restarting=False, _loaded_from_state_dict=False, _resuming_from_checkpoint=False)


def as_in_epoch(trainer: pl.Trainer, epoch: int) -> AbstractContextManager[None]:
    return LOOPS.assign(trainer.fit_loop.epoch_progress.current, "completed", epoch)


def step_is_done(trainer: pl.Trainer) -> bool:
    """Return whether the last batch that was fetched has had its optimizer step, or has been accumulated."""
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return progress.processed == progress.ready


def steps_begun(trainer: pl.Trainer) -> int:
    """Return for how many of this epoch's batches `training_step` has been called."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.started  # type: ignore[attr-defined]


def step_is_logged(trainer: pl.Trainer) -> bool:
    """Return whether the last batch that was fetched is past its hooks, after which the loggers get its values."""
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    return progress.completed == progress.ready


def validates_only_to_stop(trainer: Any) -> bool:
    """Return whether the validation that is about to start is an extra one, which Lightning runs before it stops."""
    if not trainer.should_stop or getattr(trainer, "_val_check_time_interval", None) is not None:
        return False
    is_due = from_lightning(trainer, "loops._TrainingEpochLoop")._should_check_val_fx
    with LOOPS.assign(trainer, "should_stop", False):
        return not is_due(trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher)


def had_all_batches(trainer: pl.Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def step_plateau_schedulers(trainer: pl.Trainer) -> None:
    """Lightning does this after an epoch's last hook, and so after its checkpoint."""
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)


def plateau_schedulers_only_if(trainer: pl.Trainer, has_value: Callable[[str], bool]) -> AbstractContextManager[None]:
    """Leave out the step of each plateau scheduler whose monitored value is missing, where Lightning would raise."""

    def wrapper(stock: Callable[..., None]) -> Callable[..., None]:
        def update(*args: Any, **kwargs: Any) -> None:
            configs: Any = trainer.lr_scheduler_configs
            kept = [config for config in configs if not config.reduce_on_plateau or has_value(config.monitor)]
            with LOOPS.assign(trainer.strategy, "lr_scheduler_configs", kept):
                stock(*args, **kwargs)

        return update

    return LOOPS.wrap(trainer.fit_loop.epoch_loop, "update_lr_schedulers", wrapper)


def monitored_values(trainer: pl.Trainer) -> dict[str, Tensor]:
    """Return `callback_metrics` itself, without the merging that reading it may start."""
    return trainer._logger_connector._callback_metrics


def validation_loaders(trainer: pl.Trainer) -> list[Any]:
    """Return the fit's validation loaders, which are set up now if they have not been."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    if loop._combined_loader is None and trainer.enable_validation:
        trainer.validating = True
        loop.setup_data()
        trainer.training = True
    return [] if loop._combined_loader is None else loop._combined_loader.flattened
