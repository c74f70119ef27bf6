"""The result of `self.all_gather` when the ranks' parts do not stack to stock DDP's `(ranks, rows, ...)`.

Code that was written for stock DDP reads that shape in many ways. Each of them must get the right rows or an error,
so the result is a tensor subclass that looks at what is done with it. Flattening the ranks and the rows together gives
`MergedRows`, and a reduction over both gives a plain tensor.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_distplug.collectives.payload.subclasses import WatchedTensor, plain
from lightning_distplug.collectives.tracing import untraced
from lightning_distplug.evaluation.merged_rows import Layout, MergedRows
from lightning_distplug.evaluation.operations import (
    CONVERSIONS,
    JOINS,
    RESHAPES,
    indexes_first_dim,
    keeps_rows_in_place,
    name_of,
    named_dims,
)

_TRANSPOSITIONS = {"transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "t", "T", "mT"}
_ORDER_FREE = {"unique", "masked_select"}
_ESCAPES = {"numpy", "tolist", "__array__", "__iter__"}  # their results could be read by rank without our seeing it


def stack_parts(rows: Tensor, shapes: Sequence[tuple[int, ...] | None], rank: int) -> Tensor:
    """Give `rows`, which are the ranks' parts one after the other, the shape that `self.all_gather` returns.

    Args:
        rows: The joined parts.
        shapes: The shape of each rank's part, or `None` for a rank that had none.
        rank: This rank's place in `shapes`.

    >>> gathered = stack_parts(torch.tensor([0, 2, 4, 1, 3]), [(3,), (2,)], rank=0)
    >>> gathered.flatten().tolist(), gathered.transpose(0, 1).flatten().tolist()
    ([0, 2, 4, 1, 3], [0, 1, 2, 3, 4])
    """
    present = [shape for shape in shapes if shape is not None]
    are_equal = len(set(present)) == 1
    stacked = rows.view(len(present), *present[0]) if are_equal else rows.unsqueeze(0)
    if (are_equal and len(present) == len(shapes)) or not stacked.numel():
        return stacked
    counts = [0 if shape is None else shape[0] if shape else 1 for shape in shapes]
    return UnevenRows.of(stacked, Layout(counts, rank), is_joined=not are_equal)


class UnevenRows(WatchedTensor):
    """
    Attributes:
        is_joined: If true, the counts differ and the shape is `(1, total, ...)`. If false, some ranks gave nothing,
            and the others' equal parts are stacked.
    """

    layout_of_ranks: Layout
    is_joined: bool

    @classmethod
    def of(cls, rows: Tensor, layout: Layout, is_joined: bool) -> "UnevenRows":
        marked = rows.as_subclass(cls)
        marked.layout_of_ranks, marked.is_joined = layout, is_joined
        return marked

    @property
    def counts(self) -> list[int]:
        return self.layout_of_ranks.counts

    def __deepcopy__(self, memo: Any) -> "UnevenRows":
        return self.of(plain(self).detach().clone(), self.layout_of_ranks, self.is_joined)

    def __iter__(self) -> Iterator[Tensor]:
        if self.is_joined:
            raise _refusal("iterating", self)
        return iter(plain(self))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _apply(func, tuple(args), kwargs or {})


@untraced
def _apply(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, uneven = name_of(func), list[UnevenRows]()

    def call(convert: Callable[[UnevenRows], Tensor]) -> Any:
        plain_args, plain_kwargs = apply_to_collection((args, kwargs), UnevenRows, convert)
        return func(*plain_args, **plain_kwargs)

    apply_to_collection((args, kwargs), UnevenRows, uneven.append)
    first = next((each for each in uneven if each.is_joined), uneven[0])
    if name in JOINS and named_dims(args, kwargs, plain(first).ndim) == {1}:
        return _joined_by_rank(args[0] if args else kwargs["tensors"], first)
    try:
        result = call(plain)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError) as error:
        raise _refusal(f"`{name}`", first) from error
    if not first.is_joined:
        return _from_stacked(name, args, result, first)
    if name in _ESCAPES:
        raise _refusal(f"`{name}`", first)
    if name in _TRANSPOSITIONS and result.shape[:2] == (sum(first.counts), 1):
        return MergedRows.of(call(_in_samplers_order), first.layout_of_ranks)
    return apply_to_collection(result, Tensor, lambda each: _from_joined(name, args, kwargs, each, first))


def _from_stacked(name: str, args: tuple[Any, ...], result: Any, source: UnevenRows) -> Any:
    """The first dimension is one of ranks, as under stock DDP, but it is shorter."""
    places_are_ranks = source.counts == sorted(source.counts, reverse=True)
    if not places_are_ranks and name == "__getitem__" and indexes_first_dim(args[1]):
        raise _refusal("indexing by rank", source)
    if name in CONVERSIONS:
        return UnevenRows.of(result, source.layout_of_ranks, is_joined=False)
    has_each_row = name in _TRANSPOSITIONS or (name in RESHAPES and result.shape[:1] == (sum(source.counts),))
    return MergedRows.of(result, source.layout_of_ranks) if has_each_row else result


def _from_joined(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor, source: UnevenRows) -> Any:
    """Return one tensor that an operation has made of `(1, total, ...)`, unless stock's shape would give other rows."""
    total, ndim = sum(source.counts), plain(source).ndim
    dims = set() if keeps_rows_in_place(name) else named_dims(args, kwargs, ndim) & {0, 1}
    if name == "__getitem__":
        if isinstance(args[1], UnevenRows) and args[1].dtype == torch.bool:
            return result
        dims = {0} if indexes_first_dim(args[1]) else set()
    if result.shape[:2] == (1, total) and (not dims or name in RESHAPES):
        return UnevenRows.of(result, source.layout_of_ranks, is_joined=True)
    if name in RESHAPES:
        is_safe = result.ndim > 0 and len(result) % total == 0
    else:
        reduces_all_rows = result.ndim <= ndim - 2 if dims == {0, 1} else not dims and result.ndim == 0
        is_safe = name in _ORDER_FREE or (reduces_all_rows and name != "__getitem__")
    if not is_safe:
        raise _refusal("indexing" if name == "__getitem__" else f"`{name}`", source)
    return MergedRows.of(result, source.layout_of_ranks) if name in RESHAPES and len(result) == total else result


def _parts(gathered: Tensor) -> Sequence[Tensor]:
    """Return each rank's rows."""
    if not isinstance(gathered, UnevenRows):
        return gathered.unbind()
    return plain(gathered).flatten(0, 1).split(gathered.counts)


def _in_samplers_order(gathered: UnevenRows) -> Tensor:
    """Take a row from each rank in turn, which is what transposing does to stock's shape."""
    turns = torch.cat([torch.arange(count, device="cpu") for count in gathered.counts])
    return plain(gathered)[:, turns.argsort(stable=True)]


def _joined_by_rank(gathered: Sequence[Tensor], uneven: UnevenRows) -> Tensor:
    """Join the results of several steps along the rows, as `torch.cat(gathered, dim=1)` does under stock DDP."""
    by_step = [_parts(each) for each in gathered]
    if {len(parts) for parts in by_step} != {len(uneven.counts)}:
        raise _refusal("`cat`", uneven)
    by_rank = [torch.cat(parts) for parts in zip(*by_step, strict=True)]
    return stack_parts(torch.cat(by_rank), [tuple(rows.shape) for rows in by_rank], uneven.layout_of_ranks.rank)


def _refusal(operation: str, gathered: UnevenRows) -> ValueError:
    rows = "result.flatten(0, 1)" if gathered.ndim > 1 else "result.flatten()"
    return gathered.layout_of_ranks.refusal(
        f"So the result has the shape {tuple(gathered.shape)} and not an entry for each rank, and {operation} would "
        f"not do what it does under stock DDP. `{rows}` gives all rows, and `torch.cat` joins those of several steps."
    )
