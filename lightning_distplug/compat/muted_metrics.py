"""Keep a step's updates away from torchmetrics' metrics."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_distplug.compat.patches import Patch

_MUTED = Patch(
    "`update` and `forward` of torchmetrics' metrics",
    "a stand-in step",
    "Its batch must not count, wherever the metric is kept.",
)

IS_MUTED = ContextVar("is_muted", default=False)
ON_SCRATCH_STATES = ContextVar("on_scratch_states", default=False)


def live_metrics() -> list[nn.Module]:
    """Return this process's metrics. They may be in a callback, a plain dict or a global, and none is registered."""
    classes, waiting = set[type](), list[type]([Metric, MetricCollection])
    while waiting:
        if (cls := waiting.pop()).__name__ != "_ResultMetric":  # Lightning's logged values
            classes.add(cls)
            waiting += cls.__subclasses__()
    return [each for each in gc.get_objects() if type(each) in classes]


@contextmanager
def muted(modules: Iterable[nn.Module]) -> Iterator[None]:
    """In this thread, `update` does nothing, and `forward` only returns the batch's value."""
    with ExitStack() as stack:
        stack.callback(IS_MUTED.reset, IS_MUTED.set(True))
        for each in {id(each): each for each in modules}.values():
            # A collection too, which would take metrics with equal, untouched states for one compute group.
            if isinstance(each, Metric | MetricCollection) and "_modules" in vars(each):
                stack.enter_context(_MUTED.wrap(each, "update", partial(partial, _update, each)))
                if isinstance(each, Metric):
                    stack.enter_context(_MUTED.wrap(each, "forward", partial(partial, _forward, each)))
        yield


def _parts(metric: nn.Module) -> list[Metric]:
    return [each for each in metric.modules() if isinstance(each, Metric)]


def _update(metric: nn.Module, stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if ON_SCRATCH_STATES.get() or not IS_MUTED.get():
        return stock(*args, **kwargs)
    for part in _parts(metric):
        part._computed = None  # as on the other ranks, whose next `compute` syncs


def _forward(metric: Metric, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if ON_SCRATCH_STATES.get() or not IS_MUTED.get():
        return stock(*args, **kwargs)
    with ExitStack() as stack:
        stack.callback(ON_SCRATCH_STATES.reset, ON_SCRATCH_STATES.set(True))
        for part in _parts(metric):
            stack.callback(vars(part).update, {**vars(part), "_computed": None})
            for name, default in part._defaults.items():
                vars(part)[name] = default.clone() if isinstance(default, Tensor) else []
        return stock(*args, **kwargs)
