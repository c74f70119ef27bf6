"""MONAI's metrics, whose own sync needs every rank to have data and to make every call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_distplug.collectives.copies import without_copies
from lightning_distplug.collectives.gather import gather
from lightning_distplug.compat.metrics import EXACT_SYNC, ExactSync, states_agree
from lightning_distplug.compat.muted_metrics import is_muted
from lightning_distplug.compat.patches import Patch

_SYNC = Patch(
    "how MONAI's `Cumulative` and `CumulativeAverage` add and sync",
    "exact evaluation, if MONAI is imported",
    "They fail on a rank without data or without the step, and would count a stand-in.",
)


@contextmanager
def exact_monai_metrics() -> Iterator[None]:
    with ExitStack() as stack:
        if metrics := sys.modules.get("monai.metrics"):
            stack.enter_context(_SYNC.wrap(metrics.Cumulative, "_sync", _exact_buffers))
            stack.enter_context(_SYNC.wrap(metrics.CumulativeAverage, "aggregate", _exact_average))
            stack.enter_context(_SYNC.wrap(metrics.CumulativeAverage, "get_current", _exact_current))
            for owner in (metrics.Cumulative, metrics.CumulativeAverage):
                for name in {"append", "extend"} & vars(owner).keys():
                    stack.enter_context(_SYNC.wrap(owner, name, _unless_muted))
        yield


def _unless_muted(stock: Callable[..., None]) -> Callable[..., None]:
    def add(metric: Any, *args: Any, **kwargs: Any) -> None:
        if not is_muted():
            stock(metric, *args, **kwargs)
        elif "_synced" in vars(metric):
            vars(metric)["_synced"] = False  # as on the other ranks, whose next `aggregate` syncs

    return add


def _from_each_rank(exact: ExactSync, metric: object, own: list[Tensor]) -> list[list[Tensor]]:
    """Return the states of the ranks that have any. Ranks that hold the same samples count once."""
    parts = gather([(own, exact.fingerprint(metric))] if own else [], group=exact.group)
    fingerprints = {place: fingerprint for place, (_, fingerprint) in enumerate(parts)}
    return [parts[at][0] for at in without_copies(fingerprints, lambda a, b: states_agree(parts[a][0], parts[b][0]))]


def _exact_buffers(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    def sync(metric: Any) -> None:
        exact, state = EXACT_SYNC.get(), vars(metric)
        if exact is None or state["_synced"]:
            return stock(metric)
        own = [torch.stack(rows) for rows in state["_buffers"] or ()]
        parts = _from_each_rank(exact, metric, own)
        if parts:
            joined = [torch.cat([each.to(column[0].device) for each in column]) for column in zip(*parts, strict=True)]
            state.update(_synced_tensors=joined, _synced=True)
            exact.remember(metric, "_synced", False)

    return sync


def _exact_average(stock: Callable[..., Any]) -> Callable[..., Any]:
    return _averaged(stock, lambda metric: (metric.sum, metric.count))


def _exact_current(stock: Callable[..., Any]) -> Callable[..., Any]:
    return _averaged(stock, lambda metric: (metric.val.where(metric.val.isfinite(), 0), torch.ones(())))


def _averaged(stock: Callable[..., Any], sum_and_count: Callable[[Any], Any]) -> Callable[..., Any]:
    def average(metric: Any, to_numpy: bool = True) -> Any:
        if (exact := EXACT_SYNC.get()) is None:
            return stock(metric, to_numpy)
        parts = _from_each_rank(exact, metric, [] if metric.val is None else list(sum_and_count(metric)))
        if not parts:
            return 0
        total, count = (torch.stack(column).sum(0) for column in zip(*parts, strict=True))
        mean = torch.where(count.to(total.device) > 0, total / count.to(total.device), total)
        return mean.cpu().numpy() if to_numpy else mean

    return average
