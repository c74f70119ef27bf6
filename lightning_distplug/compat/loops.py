"""Lightning's evaluation and prediction loops, reporting to an observer at the points where ranks must agree."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.combined_loader import _shutdown_workers_and_reset_iterator
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lightning_distplug.compat.loaders import for_prediction, is_indexed
from lightning_distplug.compat.namespaces import extended
from lightning_distplug.compat.patches import Patch
from lightning_distplug.compat.results import LocalResults, local_results

if TYPE_CHECKING:
    from lightning.pytorch.loops import _EvaluationLoop, _PredictionLoop
    from lightning.pytorch.utilities import CombinedLoader
else:
    _EvaluationLoop = _PredictionLoop = CombinedLoader = object  # `extended` supplies the object's own class

LOOPS = Patch(
    "the loops' classes, and their logged results",
    "exact evaluation, uneven training",
    "Each rank would decide alone when to end, validate or stop, and sync each logged key in its own order.",
)
LOADERS = Patch(
    "the Trainer's preparation of loaders",
    "they are set up",
    "Lightning would pad the data, and refuse a rank that has none.",
)


class Observer(Protocol):
    def prepare_loader(self, loader: Any, as_on_one_device: Callable[[Any], Any]) -> Any: ...
    def on_loaders_prepared(self, loaders: list[Any]) -> list[Any]: ...
    def before_iterating(self, loaders: list[Any]) -> list[Any]: ...
    def running(self) -> AbstractContextManager[None]: ...
    def before_start_hooks(self) -> None: ...
    def before_steps(self) -> None: ...
    def before_step(self, batch: Any, loader_index: int) -> None: ...
    def batch_number(self, loader: int, step: int) -> int: ...
    def batch_indices(self, loader: Any) -> Any: ...
    def after_steps(self) -> None: ...
    def epoch_end_hooks(self) -> AbstractContextManager[None]: ...


_Observer = TypeVar("_Observer", bound=Observer)


class _Passes(CombinedLoader):
    """What the loop's fetcher draws from. Its entries have a `loader`, and say whether each `is_planned`."""

    @property
    def limits(self) -> Any:
        return self._limits

    @limits.setter
    def limits(self, limits: Any) -> None:
        self._limits = [
            math.inf if each.is_planned else limit for each, limit in zip(self.flattened, limits, strict=True)
        ]

    def reset(self) -> None:
        super().reset()
        for each in self.flattened:
            _shutdown_workers_and_reset_iterator(each.loader)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(None), ()  # a spawned loader worker may get a pickle of the Trainer


class ObservedLoop:
    """What the two loops share. It stands before Lightning's class, whose methods `super()` reaches."""

    observer: Observer
    trainer: pl.Trainer
    _combined_loader: Any
    _data_fetcher: Any
    batch_counts: list[int | float]  # after limits, as the progress bar shows them
    stage: RunningStage

    @property
    def is_sequential(self) -> bool:
        return self.combination == "sequential"

    @property
    def combination(self) -> str:
        return self._combined_loader._mode

    @property
    def limit(self) -> int | float:
        return getattr(self.trainer, f"limit_{self.stage.dataloader_prefix}_batches")

    @property
    def steps_fetch_for_themselves(self) -> bool:
        prefix = self.stage.dataloader_prefix
        step = getattr(self.trainer.lightning_module, f"{'validation' if prefix == 'val' else prefix}_step")
        return is_param_in_hook_signature(step, "dataloader_iter", explicit=True)

    def setup_data(self) -> None:
        connector, prepared = self.trainer._data_connector, []
        stock = connector._prepare_dataloader

        def prepare(dataloader: Any, shuffle: bool, mode: RunningStage) -> Any:
            def as_on_one_device(loader: Any) -> Any:
                if mode == RunningStage.PREDICTING and is_indexed(loader) and loader.batch_size is not None:
                    return for_prediction(self.trainer, loader)
                with LOADERS.set(self.trainer._accelerator_connector, "use_distributed_sampler", False):
                    return stock(loader, shuffle, mode)

            if mode == RunningStage.TRAINING:  # a loader hook may ask for `estimated_stepping_batches`
                return stock(dataloader, shuffle, mode)
            prepared.append(dataloader)
            return self.observer.prepare_loader(dataloader, as_on_one_device)

        with (
            LOADERS.set(connector, "_prepare_dataloader", prepare),
            LOADERS.set(self.trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True),
        ):
            super().setup_data()  # type: ignore[misc]
        if prepared:
            self._combined_loader.flattened = self.observer.on_loaders_prepared(list(self._combined_loader.flattened))

    def run(self) -> Any:
        with self.observer.running():
            return super().run()  # type: ignore[misc]

    def run_stand_in(self, batch: Any, step: int, loader: int) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        seen, self._data_fetcher = self._combined_loader, None
        passes: Any = object.__new__(extended(type(seen), _Passes))
        vars(passes).update(vars(seen), _iterator=None)
        passes.flattened = self.observer.before_iterating(seen.flattened)
        with LOOPS.set(self, "_combined_loader", passes):
            super().reset()  # type: ignore[misc]

    def recount(self) -> None:
        """Call this when a pass has a new length."""
        if self._data_fetcher is not None and self._data_fetcher.length is not None:
            self._data_fetcher.length = sized_len(self._data_fetcher.combined_loader)

    def on_run_start(self) -> None:
        self.observer.before_start_hooks()
        super().on_run_start()  # type: ignore[misc]
        self.observer.before_steps()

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
    def results(self) -> LocalResults:
        assert isinstance(self._results, LocalResults)
        return self._results

    def logger_step(self, index: int) -> int:
        return self._seen_batches_per_dataloader[index]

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
        self.results.start_step(is_stand_in=True)
        super()._evaluation_step(batch, step, loader, None)
        self.batch_progress.load_state_dict(progress)
        self._seen_batches_per_dataloader[loader] = logged_steps

    def _on_evaluation_epoch_end(self) -> None:
        with self.observer.epoch_end_hooks():
            super()._on_evaluation_epoch_end()


class ObservedPredictionLoop(ObservedLoop, _PredictionLoop):
    stage = RunningStage.PREDICTING

    @property
    def batch_counts(self) -> list[int | float]:  # type: ignore[override]
        return self.max_batches

    def _predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        self.observer.before_step(batch, dataloader_idx)
        super()._predict_step(batch, batch_idx, dataloader_idx, dataloader_iter)

    def _build_kwargs(self, batch: Any, batch_idx: int, dataloader_idx: int | None) -> Any:
        return super()._build_kwargs(batch, self.observer.batch_number(dataloader_idx or 0, batch_idx), dataloader_idx)

    def _get_batch_indices(self, dataloader: object) -> Any:
        planned = self.observer.batch_indices(dataloader)
        return super()._get_batch_indices(dataloader) if planned is None else planned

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
        stack.enter_context(LOOPS.set(loop, "__class__", extended(type(loop), mixin)))
        if not trainer.predicting:
            stack.enter_context(LOOPS.set(loop, "_results", local_results(loop._results)))
        stack.enter_context(LOOPS.set(loop, "observer", make_observer(loop)))
        yield loop.observer


def observer_of(trainer: pl.Trainer) -> Any:
    """Return what observes the running evaluation loop, if anything does."""
    return getattr(trainer._active_loop, "observer", None)
