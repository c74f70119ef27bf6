"""Lightning's fit loops, reporting to an observer at the points where ranks must agree."""

import importlib
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.types import _Stateful
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from lightning_distplug.compat.hook_calls import reporting_hooks
from lightning_distplug.compat.loaders import index_sampler, is_indexed, pads
from lightning_distplug.compat.loops import LOADERS, LOOPS
from lightning_distplug.compat.namespaces import extended, from_lightning, is_lightning, namespaces_of
from lightning_distplug.compat.results import LocalResults, local_results

if TYPE_CHECKING:
    from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
    from lightning.pytorch.loops.optimization import _AutomaticOptimization
else:
    _FitLoop = _TrainingEpochLoop = _AutomaticOptimization = object  # `extended` supplies the loop's own class


class Decisions(Protocol):
    should_stop: bool  # as all ranks last agreed
    validation_is_due: bool  # by the clock

    def agree(self, place: str) -> object: ...


class Steps(Protocol):
    skipped: bool  # the last step, on this rank
    skipped_output: dict[str, Any]
    nothing_to_learn: bool  # from the last step, on all ranks
    keeps_gradients: bool  # that a checkpoint has brought
    mean_loss: Any  # of the step's micro-batches

    def after_backward(self) -> None: ...


class Observer(Protocol):
    has_had_no_step: bool  # a resumed epoch, since the resume

    @property
    def holds_loaders(self) -> bool: ...  # it is too early to reload them
    @property
    def goes_on_in_epoch(self) -> bool: ...  # the epoch that is starting is a resumed one
    @property
    def is_cut_up(self) -> bool: ...  # the step is run once for each micro-batch
    @property
    def decisions(self) -> Decisions: ...
    @property
    def steps(self) -> Steps: ...
    @property
    def finds_its_place(self) -> bool: ...  # in the data, after Lightning's own resume
    @property
    def passes(self) -> Sequence[Any]: ...  # what the loop iterates over in the place of the loaders
    @property
    def shows_other_loaders(self) -> bool: ...  # than those that it iterates over

    def fitting(self) -> AbstractContextManager[None]: ...
    def setting_up(self) -> AbstractContextManager[None]: ...
    def prepare_loaders(self, loaders: list[Any], combination: str) -> list[Any] | None: ...
    def make_passes(self, loaders: list[Any]) -> None: ...
    def after_setup(self) -> None: ...
    def all_ranks(self, subject: str, value: Any) -> list[Any]: ...
    def before_epoch(self) -> None: ...
    def in_start_hooks(self) -> AbstractContextManager[None]: ...
    def starting_epoch(self) -> AbstractContextManager[bool]: ...
    def unfinished_step(self) -> tuple[bool, bool]: ...  # whether a resumed step's end is due, and its validation
    def advancing(self, fetcher: Any) -> AbstractContextManager[Any]: ...
    def micro_batches(self, first: Any) -> Iterator[tuple[Any, bool]]: ...  # each, and whether it is the last
    def before_module_hook(self, name: str) -> None: ...
    def after_module_hook(self, name: str, response: Any) -> Any: ...
    def before_validation(self) -> None: ...
    def after_step(self, validated: bool) -> None: ...
    def after_steps(self) -> None: ...
    def after_epoch(self) -> None: ...


def _over_passes(combined: Any, observer: Observer) -> AbstractContextManager[None]:
    """An iterator that starts meanwhile keeps them."""
    return LOADERS.assign(combined, "_flattened", list(observer.passes))


def _as_agreed(trainer: pl.Trainer, observer: Observer) -> AbstractContextManager[None]:
    """Hide a wish to stop that the other ranks have not heard of yet."""
    agreed = observer.decisions.should_stop
    return nullcontext() if trainer.should_stop == agreed else LOOPS.assign(trainer, "should_stop", agreed)


class _ObservedFitLoop(_FitLoop):
    observer: Observer
    _setting_up: ExitStack | None = None

    @property  # type: ignore[override]
    def max_batches(self) -> int | float:
        return vars(self)["max_batches"]

    @max_batches.setter
    def max_batches(self, own: int | float) -> None:
        # `setup_data` goes on to work out the validation points from it.
        vars(self)["max_batches"] = max(self.observer.all_ranks("the batch count", own)) if self._setting_up else own

    @property
    def done(self) -> bool:
        with _as_agreed(self.trainer, self.observer):
            return super().done

    def setup_data(self) -> None:
        if self._combined_loader is not None and (self.observer.holds_loaders or not self._should_reload_train_dl):
            return
        module = importlib.import_module(f"{namespaces_of(self.trainer)[-1]}.loops.fit_loop")
        with ExitStack() as stack:
            stack.enter_context(self.observer.setting_up())
            stack.enter_context(LOADERS.set(self, "_setting_up", stack))
            stack.enter_context(LOADERS.wrap(module, "has_len_all_ranks", self._all_sized))
            stack.enter_context(LOADERS.wrap(module, "_request_dataloader", partial(self._request, stack)))
            super().setup_data()
        self.observer.after_setup()

    def _load_combined_loader_states(self) -> None:
        """Lightning's last act before it starts the loaders."""
        super()._load_combined_loader_states()
        if self._setting_up is None or (combined := self._combined_loader) is None:
            return
        self.observer.make_passes(combined.flattened)
        trainer: Any = self.trainer
        parse, limits = from_lightning(trainer, "loops.fit_loop._parse_num_batches"), combined.limits
        assert limits is not None
        for index, (loader, own) in enumerate(zip(combined.flattened, self.observer.passes, strict=True)):
            if (length := sized_len(own)) != sized_len(loader):
                limits[index] = parse(trainer.state.stage, length, trainer.limit_train_batches)
        self._setting_up.enter_context(_over_passes(combined, self.observer))

    def on_save_checkpoint(self) -> dict[str, Any]:
        if not self.observer.shows_other_loaders:
            return super().on_save_checkpoint()
        with LOADERS.assign(self, "_combined_loader", None):  # asking one for its state would start it
            return super().on_save_checkpoint()

    def _all_sized(self, stock: Callable[..., bool]) -> Callable[..., bool]:
        def all_sized(loader: Any, strategy: Any, allow_zero_length: bool = False) -> bool:
            sized = sized_len(loader) is not None
            if not all(self.observer.all_ranks("a training loader", sized)):
                return False
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*but local rank has zero length")
                return stock(loader, strategy, True)

        return all_sized

    def _request(self, stack: ExitStack, stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def request(source: Any) -> Any:
            given = stock(source)
            combined = given
            if not is_lightning(given, "CombinedLoader"):
                combined = from_lightning(self.trainer, "utilities.CombinedLoader")(given, "max_size_cycle")
            if (loaders := self.observer.prepare_loaders(combined.flattened, combined._mode)) is None:
                return given
            stack.enter_context(LOADERS.set(self.trainer._accelerator_connector, "use_distributed_sampler", False))
            prepared = type(combined)(combined.iterables, combined._mode)
            prepared.flattened = loaders
            return prepared

        return request

    def run(self) -> None:
        with self.observer.fitting():
            if self._combined_loader is not None and self.restarting and self._combined_loader_states_to_load:
                # `estimated_stepping_batches` has started the loaders before their positions were restored.
                self._load_combined_loader_states()
                self.observer.make_passes(self._combined_loader.flattened)
                with _over_passes(self._combined_loader, self.observer):
                    iter(self._data_fetcher)  # type: ignore[arg-type]
            super().run()

    def on_advance_start(self) -> None:
        self.observer.before_epoch()
        self.setup_data()
        with self.observer.in_start_hooks():
            super().on_advance_start()

    def on_run_start(self) -> None:
        super().on_run_start()
        self.observer.decisions.agree("the start of training")

    def on_advance_end(self) -> None:
        self.observer.after_steps()
        super().on_advance_end()
        self.observer.after_epoch()


class _ObservedEpochLoop(_TrainingEpochLoop):
    observer: Observer
    _validates = False
    _may_validate = True

    @property
    def done(self) -> bool:
        with _as_agreed(self.trainer, self.observer):
            return super().done

    def reset(self) -> None:
        if self.observer.goes_on_in_epoch:
            return None
        if not (self.restarting and self.observer.finds_its_place):
            return super().reset()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        with (
            self.observer.starting_epoch() as needs_new_iterator,
            _over_passes(data_fetcher.combined_loader, self.observer),
        ):
            before = data_fetcher.combined_loader._iterator
            super().on_run_start(data_fetcher)
            if needs_new_iterator and data_fetcher.combined_loader._iterator is before:
                iter(data_fetcher)
                data_fetcher.fetched += self.batch_progress.current.ready
        is_unfinished, may_validate = self.observer.unfinished_step()
        if is_unfinished:
            with LOOPS.assign(self, "_may_validate", may_validate):
                self.on_advance_end(data_fetcher)

    def _broadcast_sigterm_tensor(self) -> None:
        """Signals travel with the observer's agreement, for which the host need not wait for the device."""

    def advance(self, data_fetcher: Any) -> None:
        with self.observer.advancing(data_fetcher) as fetcher:
            super().advance(fetcher)

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        self.observer.after_step(self._validates)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        trainer: Any = self.trainer
        with _as_agreed(trainer, self.observer):
            if not self._may_validate:
                self._validates = False
            elif getattr(trainer, "_val_check_time_interval", None) is None:
                self._validates = super()._should_check_val_fx(data_fetcher)
            else:
                due = self.observer.decisions.validation_is_due or self.val_loop.restarted_mid_evaluation
                with LOOPS.set(trainer, "_last_val_time", -math.inf if due else math.inf):
                    self._validates = super()._should_check_val_fx(data_fetcher)
        if self._validates:
            self.observer.before_validation()
        return self._validates


class _SkippingOptimization(_AutomaticOptimization):
    """Lightning refuses `None` from a step on several ranks, so the strategy returns a blank loss in its place."""

    observer: Observer

    def run(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        outputs = super().run(*args, **kwargs)
        self.observer.steps.after_backward()
        return self.observer.steps.skipped_output if self.observer.steps.skipped else outputs

    def _make_closure(self, kwargs: Any, optimizer: Any, batch_idx: int) -> Any:
        closure, steps = super()._make_closure(kwargs, optimizer, batch_idx), self.observer.steps
        if steps.keeps_gradients:
            closure._zero_grad_fn = None
        if self.observer.is_cut_up:
            closure._step_fn = partial(self._micro_steps, kwargs, closure._zero_grad_fn, closure._backward_fn)
            closure._zero_grad_fn = None
        return closure

    def _micro_steps(self, kwargs: Any, zero_grad: Any, backward: Any) -> Any:
        """The closure runs the last one's backward pass, in which the gradients are synced."""
        strategy: Any = self.trainer.strategy
        extra = None  # the first one's, whose batch the hooks get
        for batch, is_last in self.observer.micro_batches(kwargs["batch"]):
            with nullcontext() if is_last else strategy.block_backward_sync():
                result = self._training_step({**kwargs, "batch": batch})
                if extra is None and zero_grad is not None:
                    zero_grad()
                extra = result.extra if extra is None else extra
                if not is_last and result.closure_loss is not None and backward is not None:
                    backward(result.closure_loss)
        if result.loss is not None and (loss := self.observer.steps.mean_loss) is not None:
            result.loss, result.extra = loss / self.trainer.accumulate_grad_batches, extra
        return result

    def _training_step(self, kwargs: Any) -> Any:
        result = super()._training_step(kwargs)
        return self.output_result_cls(None) if self.observer.steps.nothing_to_learn else result


@contextmanager
def observing_fit(trainer: pl.Trainer, observer: Observer) -> Iterator[None]:
    """The loops stay the same objects, with their progress."""
    epoch_loop = trainer.fit_loop.epoch_loop
    mixins: list[tuple[Any, Any]] = [
        (trainer.fit_loop, _ObservedFitLoop),
        (epoch_loop, _ObservedEpochLoop),
        (epoch_loop.automatic_optimization, _SkippingOptimization),
    ]

    with ExitStack() as stack:
        for loop, mixin in mixins:
            stack.enter_context(LOOPS.set(loop, "__class__", extended(type(loop), mixin)))
            stack.enter_context(LOOPS.set(loop, "observer", observer))
        stack.enter_context(reporting_hooks(trainer, observer))
        yield


@contextmanager
def local_training_results(trainer: pl.Trainer) -> Iterator[LocalResults]:
    loop = trainer.fit_loop.epoch_loop
    with LOOPS.set(loop, "_results", results := local_results(loop._results)):
        yield results


def logger_step(trainer: pl.Trainer) -> int | None:
    """Return the step at which the loggers get the running batch's values, if they do."""
    is_held_back = is_accumulating(trainer) and trainer.lightning_module.automatic_optimization
    takes_them = not is_held_back and (trainer._logger_connector.should_update_logs or trainer.fast_dev_run)  # type: ignore[attr-defined]
    return trainer.fit_loop.epoch_loop._batches_that_stepped if takes_them else None


def has_exact_length(trainer: pl.Trainer) -> bool:
    """Return whether the training loaders' lengths can be trusted. Those of streams and bucketing samplers cannot."""

    def is_plain(loader: Any) -> bool:
        if not is_indexed(loader) or isinstance(loader, _Stateful):
            return False
        source = index_sampler(loader)
        sampler = source.sampler if type(source) is BatchSampler else source
        return type(sampler) in (SequentialSampler, RandomSampler) or pads(sampler)

    combined = trainer.fit_loop._combined_loader
    return combined is not None and all(map(is_plain, combined.flattened))


def validation_time_is_up(trainer: Any) -> bool:
    interval = getattr(trainer, "_val_check_time_interval", None)
    return interval is not None and time.monotonic() - getattr(trainer, "_last_val_time", math.inf) >= interval


def is_accumulating(trainer: pl.Trainer) -> bool:
    """Return whether the current batch ends with gradients that no optimizer step has used."""
    return trainer.fit_loop._should_accumulate()


def epoch_is_over(trainer: pl.Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._is_training_done


def validation_is_unfinished(trainer: pl.Trainer) -> bool:
    """Return whether a fit is among the batches of a validation."""
    return trainer.validating and trainer._logger_connector._first_loop_iter is not None


def has_read_ahead(fetcher: Any) -> bool:
    return bool(fetcher.batches)


def step_fetches_for_itself(fetcher: Any) -> bool:
    """Return whether `training_step` takes `dataloader_iter`."""
    return is_lightning(fetcher, "_DataLoaderIterDataFetcher")


def forget_loader_states(trainer: pl.Trainer) -> None:
    """Drop the positions that a checkpoint has brought, before the loaders get them."""
    trainer.fit_loop._combined_loader_states_to_load = []
