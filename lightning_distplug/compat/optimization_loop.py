"""Lightning's automatic optimisation, with skipped steps and micro-batches."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import lightning.pytorch as pl

from lightning_distplug.compat.loops import LOOPS
from lightning_distplug.compat.namespaces import extended

if TYPE_CHECKING:
    from lightning.pytorch.loops.optimization import _AutomaticOptimization
else:
    _AutomaticOptimization = object  # `extended` supplies the loop's own class


class OptimizationObserver(Protocol):
    """`training/loop.py` describes each member."""

    current: Any  # the step's record

    @property
    def runner(self) -> Any: ...
    @property
    def runs_step_in_pieces(self) -> bool: ...
    def outputs_for_hooks(self, outputs: dict[str, Any]) -> dict[str, Any]: ...
    def micro_batches(self, first: Any) -> Iterator[tuple[Any, bool]]: ...


class _ObservedOptimization(_AutomaticOptimization):
    """Lightning refuses `None` from a step on several ranks, so the strategy returns a blank loss in its place."""

    observer: OptimizationObserver

    def run(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        outputs = super().run(*args, **kwargs)
        self.observer.runner.after_backward()
        step = self.observer.current
        if step.skipped:  # the outputs are of a blank loss, or of a stand-in
            outputs = {} if step.constant_output is None else self._result_of(step.constant_output).asdict()
        return self.observer.outputs_for_hooks(outputs)

    def _make_closure(self, kwargs: Any, optimizer: Any, batch_idx: int) -> Any:
        closure = super()._make_closure(kwargs, optimizer, batch_idx)
        if self.observer.runner.keeps_gradients:
            closure._zero_grad_fn = None
        if self.observer.runs_step_in_pieces:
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
        if result.loss is not None and (loss := self.observer.current.mean_loss) is not None:
            result.loss, result.extra = loss / self.trainer.accumulate_grad_batches, extra
        return result

    def _training_step(self, kwargs: Any) -> Any:
        result = super()._training_step(kwargs)
        step = self.observer.current
        if not step.nothing_to_learn:
            return result
        result = self._result_of(step.constant_output)
        if getattr(self.trainer.precision_plugin, "scaler", None) is not None:
            result.loss = None  # or the loss scaler would insist on gradients
        return result

    def _result_of(self, output: Any) -> Any:
        return self.output_result_cls.from_training_step_output(output, self.trainer.accumulate_grad_batches)


@contextmanager
def observing_optimization(trainer: pl.Trainer, observer: OptimizationObserver) -> Iterator[None]:
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    with (
        LOOPS.set(loop, "__class__", extended(type(loop), _ObservedOptimization)),
        LOOPS.set(loop, "observer", observer),
    ):
        yield
