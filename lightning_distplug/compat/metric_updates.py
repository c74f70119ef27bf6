"""Undo the updates that a step makes to torchmetrics' metrics, wherever they are kept."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_distplug.compat.patches import Patch

_FIRST_TOUCH = Patch(
    "`Metric.__getattribute__`",
    "a stand-in step",
    "It notes a metric's states when the step first touches it, to put them back.",
)
_States = dict[str, tuple[Any, Any]]  # each state, and a copy of it
_BEFORE: ContextVar[dict[int, tuple[Metric, _States]] | None] = ContextVar("states_before", default=None)


@contextmanager
def uncounted_updates() -> Iterator[None]:
    before: dict[int, tuple[Metric, _States]] = {}
    token = _BEFORE.set(before)
    try:
        with _FIRST_TOUCH.wrap(Metric, "__getattribute__", _noting_states):
            yield
    finally:
        _BEFORE.reset(token)
        for metric, states in before.values():
            _restore(metric, states)


def _noting_states(get: Callable[[Metric, str], Any]) -> Callable[[Metric, str], Any]:
    def noting(metric: Metric, name: str) -> Any:
        if (before := _BEFORE.get()) is not None and id(metric) not in before:
            attributes = get(metric, "__dict__")
            # Lightning's logged values are metrics too. One that is still being built has nothing to put back.
            is_users = "has_reset" not in attributes and "_is_synced" in attributes and attributes.get("_defaults")
            names = [*attributes["_defaults"], "_update_count", "_forward_cache"] if is_users else []
            before[id(metric)] = metric, {each: (attributes[each], _copied(attributes[each])) for each in names}
        return get(metric, name)

    return noting


def _copied(state: Any) -> Any:
    return state.detach().clone() if isinstance(state, Tensor) else copy.copy(state)


def _restore(metric: Metric, states: _States) -> None:
    """In place, because the metrics of a collection share their states."""
    for name, (state, saved) in states.items():
        if isinstance(state, Tensor) and name != "_forward_cache":
            with torch.inference_mode():  # it may be an inference tensor
                state.copy_(saved)
        elif isinstance(state, list):
            state[:] = saved
        vars(metric).update({name: state, "_computed": None})
