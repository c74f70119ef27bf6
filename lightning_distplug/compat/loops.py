"""Lightning's evaluation and prediction loops, reporting to an observer at the points where ranks must agree."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import lightning.pytorch as pl
import torch
from lightning.pytorch.trainer.states import RunningStage

from lightning_distplug.compat.loaders import for_prediction, is_indexed
from lightning_distplug.compat.namespaces import extended
from lightning_distplug.compat.patches import Patch
from lightning_distplug.compat.results import LocalResults, local_results

if TYPE_CHECKING:
    from lightning.pytorch.loops import _EvaluationLoop, _PredictionLoop
else:
    _EvaluationLoop = _PredictionLoop = object  # `extended` supplies the loop's own class

_LOOP = Patch(
    "the evaluation loop's class and logged results",
    "exact evaluation",
    "Lightning syncs each logged key by itself, in each rank's own order. The new class extends the loop's own.",
)
_LOADERS = Patch(
    "the Trainer's preparation of loaders",
    "evaluation loaders are set up",
    "Lightning would pad the data, and refuse a rank that has none.",
)


class StartOver(BaseException):
    """Raised on all ranks during the first step, to run the steps anew. The user's `except Exception` lets it by."""


class Observer(Protocol):
    def prepare_loader(self, loader: Any, as_on_one_device: Callable[[Any], Any]) -> Any: ...
    def on_loaders_prepared(self) -> None: ...
    def before_iterating(self, again: bool) -> None: ...
    def running(self) -> AbstractContextManager[None]: ...
    def before_start_hooks(self) -> None: ...
    def before_steps(self, again: bool) -> None: ...
    def before_step(self, batch: Any, loader_index: int) -> None: ...
    def batch_number(self, loader: int, step: int) -> int: ...
    def after_steps(self) -> None: ...
    def epoch_end_hooks(self) -> AbstractContextManager[Any]: ...
    def after_epoch_end_hooks(self) -> None: ...


_Observer = TypeVar("_Observer", bound=Observer)


class ObservedLoop:
    """What the two loops share. It stands before Lightning's class, whose methods `super()` reaches."""

    observer: Observer
    trainer: pl.Trainer
    _combined_loader: Any
    batch_counts: list[int | float]  # after limits; Lightning iterates no further
    stage: RunningStage
    results: LocalResults | None
    batch_progress: Any
    _is_starting_over = False

    @property
    def is_sequential(self) -> bool:
        return self.combination == "sequential"

    @property
    def combination(self) -> str:
        return self._combined_loader._mode

    @property
    def limit(self) -> int | float:
        return getattr(self.trainer, f"limit_{self.stage.dataloader_prefix}_batches")

    def setup_data(self) -> None:
        if self._is_starting_over:
            return
        connector, prepared = self.trainer._data_connector, []
        stock = connector._prepare_dataloader

        def prepare(dataloader: Any, shuffle: bool, mode: RunningStage) -> Any:
            def as_on_one_device(loader: Any) -> Any:
                if mode == RunningStage.PREDICTING and is_indexed(loader) and loader.batch_size is not None:
                    return for_prediction(self.trainer, loader)
                with _LOADERS.set(self.trainer._accelerator_connector, "use_distributed_sampler", False):
                    return stock(loader, shuffle, mode)

            if mode == RunningStage.TRAINING:  # a loader hook may ask for `estimated_stepping_batches`
                return stock(dataloader, shuffle, mode)
            prepared.append(dataloader)
            return self.observer.prepare_loader(dataloader, as_on_one_device)

        with (
            _LOADERS.set(connector, "_prepare_dataloader", prepare),
            _LOADERS.set(self.trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True),
        ):
            super().setup_data()  # type: ignore[misc]
        if prepared:
            self.observer.on_loaders_prepared()

    def run(self) -> Any:
        with self.observer.running():
            progress = self.batch_progress.state_dict()
            try:
                return super().run()  # type: ignore[misc]
            except StartOver:
                self.batch_progress.load_state_dict(progress)
                self.trainer._logger_connector.epoch_end_reached()
                if self.results is not None:
                    self.results.forget_steps()
            with _LOOP.set(self, "_is_starting_over", True):
                return super().run()  # type: ignore[misc]

    def run_stand_in(self, batch: Any, step: int, loader: int) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        self.observer.before_iterating(self._is_starting_over)
        super().reset()  # type: ignore[misc]

    def on_run_start(self) -> None:
        if not self._is_starting_over:
            self.observer.before_start_hooks()
            super().on_run_start()  # type: ignore[misc]
        self.observer.before_steps(self._is_starting_over)

    def on_run_end(self) -> Any:
        self.observer.after_steps()
        return super().on_run_end()  # type: ignore[misc]


class ObservedEvaluationLoop(ObservedLoop, _EvaluationLoop):
    @property
    def batch_counts(self) -> list[int | float]:  # type: ignore[override]
        return self._max_batches

    @property
    def stage(self) -> RunningStage:  # type: ignore[override]
        return self._stage

    @property
    def results(self) -> LocalResults:  # type: ignore[override]
        assert isinstance(self._results, LocalResults)
        return self._results

    def logger_step(self, index: int) -> int:
        return self._seen_batches_per_dataloader[index]

    def log_step_values(self, values: dict[str, float], step: int) -> None:
        self.trainer._logger_connector.log_metrics({name: torch.tensor(each) for name, each in values.items()}, step)

    def select_loader(self, index: int) -> None:
        """Point the results at a loader, as its first batch would have."""
        self.results.dataloader_idx = index if self.is_sequential and self.num_dataloaders > 1 else None

    def close_loader(self, index: int, unused_steps: int) -> None:
        """Store the epoch values of a loader, which another rank ran for `unused_steps` more steps."""
        if not self.trainer.sanity_checking:
            self._seen_batches_per_dataloader[index] += unused_steps
        super()._store_dataloader_outputs()

    def _store_dataloader_outputs(self) -> None:
        """Lightning calls this when the loader changes, which a rank without batches never sees."""

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        self.observer.before_step(batch, dataloader_idx)
        super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)

    def run_stand_in(self, batch: Any, step: int, loader: int) -> None:
        progress, logged_steps = self.batch_progress.state_dict(), self.logger_step(loader)
        self.results.forget_step_values()
        super()._evaluation_step(batch, step, loader, None)
        self.batch_progress.load_state_dict(progress)
        self._seen_batches_per_dataloader[loader] = logged_steps

    def _on_evaluation_epoch_end(self) -> None:
        with self.observer.epoch_end_hooks():
            super()._on_evaluation_epoch_end()
        self.observer.after_epoch_end_hooks()


class ObservedPredictionLoop(ObservedLoop, _PredictionLoop):
    stage = RunningStage.PREDICTING
    results = None

    @property
    def batch_counts(self) -> list[int | float]:  # type: ignore[override]
        return self.max_batches

    def _predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        self.observer.before_step(batch, dataloader_idx)
        super()._predict_step(batch, batch_idx, dataloader_idx, dataloader_iter)

    def _build_kwargs(self, batch: Any, batch_idx: int, dataloader_idx: int | None) -> Any:
        return super()._build_kwargs(batch, self.observer.batch_number(dataloader_idx or 0, batch_idx), dataloader_idx)

    def run_stand_in(self, batch: Any, step: int, loader: int) -> None:
        """Run no hook: writers would write the batch again."""
        trainer = self.trainer
        batch = trainer.lightning_module._on_before_batch_transfer(
            trainer.precision_plugin.convert_input(batch), loader
        )
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=loader)
        kwargs = self._build_kwargs(batch, step, loader if self.num_dataloaders > 1 else None)
        trainer.strategy.predict_step(*self._build_step_args_from_hook_kwargs(kwargs, "predict_step"))

    def lists_of_batches(self) -> list[tuple[list[Any], list[Any]]]:
        """Return each loader's predictions and their samples' indices, as far as the loop keeps them."""
        return list(zip(self._predictions, self.epoch_batch_indices, strict=True))


@contextmanager
def observing(trainer: pl.Trainer, make_observer: Callable[[ObservedLoop], _Observer]) -> Iterator[_Observer]:
    """Observe the loop that evaluates in this run of the trainer. It stays the same object, with its progress."""
    loop: Any = trainer.predict_loop if trainer.predicting else trainer._evaluation_loop
    with ExitStack() as stack:
        mixin = ObservedPredictionLoop if trainer.predicting else ObservedEvaluationLoop
        stack.enter_context(_LOOP.set(loop, "__class__", extended(type(loop), mixin)))
        if not trainer.predicting:
            stack.enter_context(_LOOP.set(loop, "_results", local_results(loop._results)))
        stack.enter_context(_LOOP.set(loop, "observer", make_observer(loop)))
        yield loop.observer
