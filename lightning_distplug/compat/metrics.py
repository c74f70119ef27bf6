"""Sync torchmetrics' states with our gather, so that uneven and empty ranks give one device's result."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.regression import NormalizedRootMeanSquaredError
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_mean
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.copies import without_copies
from lightning_distplug.collectives.gather import gather_over
from lightning_distplug.collectives.group import Group
from lightning_distplug.collectives.tracing import untraced
from lightning_distplug.compat.muted_metrics import ON_SCRATCH_STATES
from lightning_distplug.compat.patches import Patch

RowTypes = dict[tuple[str, str], tuple[torch.dtype, torch.Size]]


_SYNC = Patch(
    "`Metric._sync_dist`, and its overrides in torchmetrics' detection metrics",
    "exact evaluation, uneven training",
    "They abort, hang or mix up rows on uneven data.",
)


class ExactSync:
    """The ranks that metrics sync among, and the results that they have cached since."""

    def __init__(self, group: Group) -> None:
        self.group = group
        # Of the samples behind a metric's states. It is `None` if no other rank can have the same.
        self.fingerprint: Callable[[object], Hashable] = lambda metric: None
        self.empty_when_gathered: set[int] = set()  # the metrics, by `id`, that may get their data from `GatherLists`
        self._caches: dict[int, tuple[weakref.ref[Any], str, Any]] = {}

    def remember(self, metric: object, attribute: str, when_empty: object) -> None:
        self._caches[id(metric)] = weakref.ref(metric), attribute, when_empty

    def forget(self) -> None:
        for metric, attribute, when_empty in self._caches.values():
            if (alive := metric()) is not None:
                setattr(alive, attribute, when_empty)
        self._caches = {}


EXACT_SYNC: ContextVar[ExactSync | None] = ContextVar("exact_sync", default=None)


@contextmanager
def exact_metrics(group: Group = None) -> Iterator[None]:
    """Replace the sync of all metrics in this thread, which reaches those in callbacks and plain containers too."""
    overriding = [
        cls
        for cls in Metric.__subclasses__()
        if cls.__module__.startswith("torchmetrics.detection.") and "_sync_dist" in vars(cls)
    ]
    with ExitStack() as stack:
        stack.callback(EXACT_SYNC.set, EXACT_SYNC.get())
        EXACT_SYNC.set(EXACT_SYNC.get() or ExactSync(group))
        for cls in (Metric, *overriding):
            stack.enter_context(_SYNC.wrap(cls, "_sync_dist", _exact_sync))
        yield


@contextmanager
def fingerprinted_metrics(fingerprint: Callable[[object], Hashable]) -> Iterator[None]:
    """Inside `exact_metrics`, count the states of ranks that hold the same samples once."""
    exact = EXACT_SYNC.get()
    assert exact is not None
    before, exact.fingerprint = exact.fingerprint, fingerprint
    try:
        yield
    finally:
        exact.fingerprint = before


def note_lists_gathered(module: nn.Module) -> None:
    """A metric that no step has updated may now be given the gathered lists, and would count them on every rank."""
    if exact := EXACT_SYNC.get():
        metrics = (each for each in module.modules() if isinstance(each, Metric))
        exact.empty_when_gathered = {id(metric) for metric in metrics if not metric.update_count}


def _exact_sync(stock: Callable[..., None]) -> Callable[..., None]:
    @untraced
    def sync(metric: Metric, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None) -> None:
        if (exact := EXACT_SYNC.get()) is None or dist_sync_fn is not gather_all_tensors:
            return stock(metric, dist_sync_fn, process_group)
        channel = Channel.open(process_group or metric.process_group or exact.group, "metric")
        _sync_states(metric, channel, exact.fingerprint(metric), id(metric) in exact.empty_when_gathered)
        exact.remember(metric, "_computed", None)

    return sync


def forget_results(module: nn.Module, everywhere: bool = False) -> None:
    """Drop the metrics' cached results: a rank that had one would skip a sync that the others start."""
    for metric in module.modules():
        if isinstance(metric, Metric):
            metric._computed = None
    if everywhere and (exact := EXACT_SYNC.get()):
        exact.forget()


def _sync_states(metric: Metric, channel: Channel, fingerprint: Hashable, may_be_global: bool) -> None:
    local = {name: _packed(metric, name) for name in metric._reductions}
    # A state that is only its default can have another shape, and would skew a mean.
    updates = 0 if ON_SCRATCH_STATES.get() else metric.update_count or int(not _is_untouched(metric))
    own = updates, local, "" if fingerprint is None else repr(fingerprint)
    gathered = gather_over(channel, own, concat=False, call=type(metric).__name__)
    gathered[channel.me] = own  # keeps our own part in the autograd graph
    counts, by_rank, fingerprints = zip(*gathered, strict=True)
    counted = without_copies(
        {at: each or None for at, each in enumerate(fingerprints)}, lambda a, b: states_agree(by_rank[a], by_rank[b])
    )
    updated = [(counts[at], by_rank[at]) for at in counted if counts[at]] or [(1, by_rank[at]) for at in counted]
    if may_be_global and all(counts) and len(counted) > 1 and all(states_agree(local, each) for each in by_rank):
        warnings.warn(
            f"A {type(metric).__name__} was given the same data on every rank, and counts it once for each. If that "
            "data is from lists that `GatherLists` has gathered, its counts and sums are too large. Create the metric "
            "with `sync_on_compute=False`, or use its function from `torchmetrics.functional`.",
            stacklevel=1,
        )
    for name, reduction in metric._reductions.items():
        parts = [states[name] for _, states in updated]
        merged: Any
        if reduction is dim_zero_cat:
            merged = torch.cat(parts)
        elif isinstance(getattr(metric, name), list):
            # A user's override syncs its other states itself, and expects torchmetrics' order: the ranks in turn.
            in_turn = not type(metric)._sync_dist.__module__.startswith(("lightning_distplug.", "torchmetrics."))
            rows = itertools.chain.from_iterable(itertools.zip_longest(*parts) if in_turn else parts)
            merged = [row for row in rows if row is not None or not in_turn]
            merged = reduction(merged) if callable(reduction) and merged else merged
        elif reduction is dim_zero_mean:
            merged = sum(count * states[name][0] for count, states in updated) / sum(count for count, _ in updated)
        else:
            merged = torch.stack(torch.broadcast_tensors(*(state for (state,) in parts)))
            merged = reduction(merged) if callable(reduction) else merged
        setattr(metric, name, merged)
    if isinstance(metric, NormalizedRootMeanSquaredError):
        _pool_moments(metric)


def states_agree(first: Any, second: Any) -> bool:
    try:
        torch.testing.assert_close(first, second, equal_nan=True, check_device=False)
    except AssertionError:
        return False
    except TypeError:  # states of other types, such as text or encoded masks
        return repr(first) == repr(second)
    return True


def _pool_moments(metric: Any) -> None:
    """This metric's own merge of the ranks' moments raises on three ranks."""
    total = metric.total.sum(0)
    mean = (metric.total * metric.mean_val).sum(0) / total
    metric.var_val = (metric.var_val + metric.total * (metric.mean_val - mean) ** 2).sum(0)
    metric.total, metric.mean_val, metric.target_squared = total, mean, metric.target_squared.sum(0)
    metric.min_val, metric.max_val = metric.min_val.amin(0), metric.max_val.amax(0)


def _is_untouched(metric: Metric) -> bool:
    """States can outlive a reset, as FID's real features do, or come from a checkpoint."""
    for name, default in metric._defaults.items():
        state = getattr(metric, name)
        if isinstance(state, list):
            if any(not isinstance(each, Tensor) or each.numel() for each in state):
                return False
        elif not isinstance(default, Tensor) or not torch.equal(state, default.to(state)):
            return False
    return True


def _packed(metric: Metric, name: str) -> Any:
    """Return a state that is concatenated as one tensor, and any other as a list of rows of any shape."""
    state = getattr(metric, name)
    if metric._reductions[name] is not dim_zero_cat:
        return state if isinstance(state, list) else [state]
    if isinstance(state, list) and not state:
        return torch.empty(0, device=metric.device)
    return dim_zero_cat(state)


def row_types(module: nn.Module) -> RowTypes:
    """Describe the rows in the concatenated list states of the module's metrics."""
    return {key: (state[0].dtype, state[0].shape[1:]) for key, _, state in _cat_states(module) if state}


def type_empty_states(module: nn.Module, known: Iterable[RowTypes]) -> None:
    """Give an empty list state a tensor of no rows, so that torchmetrics' own sync works after the run too."""
    types: Mapping[tuple[str, str], Any] = {key: value for each in known for key, value in each.items()}
    for key, metric, state in _cat_states(module):
        if not state and key in types:
            dtype, shape = types[key]
            state.append(torch.empty(0, *shape, dtype=dtype, device="cpu" if metric.compute_on_cpu else metric.device))


def _cat_states(module: nn.Module) -> Iterator[tuple[tuple[str, str], Metric, list[Tensor]]]:
    for path, metric in module.named_modules():
        if isinstance(metric, Metric):
            for name, reduction in metric._reductions.items():
                if reduction is dim_zero_cat and isinstance(state := getattr(metric, name), list):
                    yield (path, name), metric, state


def is_metric(instance: object) -> bool:
    """Return whether `instance` is a metric of torchmetrics or of MONAI, whose states we merge over the ranks."""
    classes = type(instance).__mro__
    return Metric in classes or any(cls.__module__.startswith("monai.metrics") for cls in classes)


def states_on_host(metric: object) -> list[Any]:
    """Return what a metric has accumulated on this rank."""
    if isinstance(metric, Metric):
        states = [_packed(metric, name) for name in metric._reductions]
    else:
        states = [vars(metric).get(name) for name in ("_buffers", "sum", "count")]
    return apply_to_collection(states, Tensor, lambda each: each.detach().as_subclass(Tensor).cpu())
