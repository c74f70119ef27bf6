"""Keep a stand-in step's updates away from torchmetrics' metrics.

Metrics may live anywhere: in the module, in a callback, in a plain dict or in a global. So we do not look for them.
While a stand-in runs, their base classes hand out muted versions of `update` and `forward` instead.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_distplug.compat.patches import Patch

_MUTED = Patch(
    "`update` and `forward` of torchmetrics' metrics",
    "a stand-in step",
    "Its batch must not count, wherever the metric is kept.",
)
_RECOMPILED = Patch(
    "`Module.__setattr__`, by a function that only calls it",
    "a stand-in step",
    "Compiled code has a metric's `update` built in, and does not look it up again. It does check this function, which "
    "every update calls. With another one there, such code is compiled anew.",
)

# True while a muted `forward` computes its batch's value. The metric's real states are put aside meanwhile.
ON_SCRATCH_STATES = ContextVar("on_scratch_states", default=False)


@dataclass(eq=False)
class _Muting:
    """One use of `muted`.

    Attributes:
        thread: The thread that runs the step.
        until_end: Unwinds when the step ends.
        new_metrics: The metrics that were made during the step, by their `id`.
    """

    thread: int
    until_end: ExitStack
    new_metrics: dict[int, nn.Module] = field(default_factory=dict)


# Not a context variable, because autograd's device threads would not see one.
_MUTINGS: list[_Muting] = []


@contextmanager
def muted() -> Iterator[None]:
    """Make `update` do nothing, and `forward` only return the batch's value.

    This holds in the calling thread and in backward passes, which run a checkpointed block again. Other threads of the
    user's may still be at work on earlier, real batches, so they are not muted.
    """
    with ExitStack() as stack:
        muting = _Muting(threading.get_ident(), stack)
        _MUTINGS.append(muting)
        stack.callback(_MUTINGS.remove, muting)
        # A collection is muted too. It would take metrics with equal, untouched states for one compute group.
        for cls in (Metric, MetricCollection):
            # Each metric keeps its `update` as an attribute of its own, so a method of the class would not be called.
            stack.enter_context(_MUTED.wrap(cls, "__getattribute__", _with_muted_methods))
        stack.enter_context(_RECOMPILED.wrap(nn.Module, "__setattr__", _as_another_function))
        yield


def is_muted() -> bool:
    """Return whether the code that asks belongs to a stand-in step."""
    return _muting_here() is not None


def _muting_here() -> _Muting | None:
    for muting in reversed(_MUTINGS):
        if muting.thread == threading.get_ident() or torch._C._current_graph_task_id() != -1:
            return muting
    return None


def _with_muted_methods(stock: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    @torch.compiler.disable  # the compiler would trace `stock` back into this function, without end
    def getattribute(metric: nn.Module, name: str) -> Any:
        found = stock(metric, name)
        return _muted_method(metric, name, found) if name in ("update", "forward") else found

    return getattribute


def _as_another_function(stock: Callable[..., None]) -> Callable[..., None]:
    return lambda module, name, value: stock(module, name, value)


def _muted_method(metric: nn.Module, name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    muting = _muting_here()
    if muting is None or type(metric).__name__ == "_ResultMetric":  # Lightning's logged values
        return stock
    if isinstance(metric, Metric) and "update" not in vars(metric):  # it is being constructed or copied
        muting.new_metrics[id(metric)] = metric
        return stock
    if isinstance(metric, MetricCollection) and name == "forward":  # it only calls its metrics
        return stock

    @torch.compiler.disable
    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        muting = _muting_here()  # anew, because the user may keep this method beyond the step
        if muting is None or ON_SCRATCH_STATES.get():
            return stock(*args, **kwargs)
        parts = [each for each in metric.modules() if isinstance(each, Metric)]
        if all(id(part) in muting.new_metrics for part in parts):
            # A step may make a metric, update it and compute it at once, which fails on empty states. So a new metric
            # takes the update, and loses it when the step ends.
            muting.until_end.enter_context(_scratch_states(parts))
            return stock(*args, **kwargs)
        for part in parts:
            part._computed = None  # as on the other ranks, whose next `compute` syncs
        if name == "update":
            return None
        with _scratch_states(parts), ExitStack() as stack:
            stack.callback(ON_SCRATCH_STATES.reset, ON_SCRATCH_STATES.set(True))
            return stock(*args, **kwargs)

    return method


@contextmanager
def _scratch_states(metrics: list[Metric]) -> Iterator[None]:
    """Give the metrics empty states, and put their own back afterwards."""
    with ExitStack() as stack:
        for metric in metrics:
            stack.callback(vars(metric).update, dict(vars(metric)))
            for name, default in metric._defaults.items():
                vars(metric)[name] = default.clone() if isinstance(default, Tensor) else []
        yield
