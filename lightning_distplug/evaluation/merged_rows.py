"""The rows of an uneven `self.all_gather`, once the user has flattened the ranks' dimension away.

They are all real, so nearly everything that is done with them is right, and returns a plain tensor. The exception is
code that computes a position in them from stock DDP's equal shares: where the padding starts, or a rank's own rows.
"""

import copy
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_distplug.collectives.payload.subclasses import WatchedTensor, plain
from lightning_distplug.collectives.tracing import untraced
from lightning_distplug.compat.tensor_subclasses import as_plain_tensors
from lightning_distplug.evaluation.operations import (
    JOINS,
    RESHAPES,
    index_of_first_dim,
    indexes_first_dim,
    keeps_rows_in_place,
    name_of,
    named_dims,
)

_PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "einsum", "inner", "cdist"}
_TRANSPOSITIONS = {"t", "T", "mT", "transpose"}
_LAYERS = re.compile(r"linear|embedding|conv\dd|\w+_pool\dd|(batch|layer|group|rms)_norm|dropout|\w*elu|silu")
_ESCAPES = {"numpy", "tolist", "__array__"}

_ALIVE: "WeakValueDictionary[int, MergedRows]" = WeakValueDictionary()  # by id, since tensors compare by element

_OWN_ROWS = (
    "Under stock DDP a rank's own rows start at `rank * len(rows)`, but here they do not. "
    "`lightning_distplug.gather(rows, with_offset=True)` returns all rows and where this rank's start."
)
_OTHERWISE = (
    "If the code means something else, take `rows = rows[: len(dataset)]` first, which is right with padding and "
    "without, and ends these checks."
)


class Layout(NamedTuple):
    """What the ranks gave to one gather."""

    counts: list[int]  # of each rank's rows
    rank: int  # this one, as an index into `counts`

    @property
    def padding(self) -> int:
        """How many more rows stock DDP would have gathered."""
        return len(self.counts) * max(self.counts) - sum(self.counts)

    @property
    def shifts_own_rows(self) -> bool:
        """Whether this rank's rows do not start at `rank * len(own_rows)`."""
        own = self.counts[self.rank]
        return own > 0 and sum(self.counts[: self.rank]) != self.rank * own

    def refusal(self, problem: str) -> ValueError:
        counts = ", ".join(map(str, self.counts[:16])) + ", ..." * (len(self.counts) > 16)
        return ValueError(
            f"self.all_gather: the ranks gave {counts} rows, because exact evaluation does not pad the data. {problem} "
            "The callback `GatherOutputs` gives all rows in the dataset's order. `DistPlugStrategy(exact_eval=False)` "
            "pads like stock DDP."
        )


class MergedRows(WatchedTensor):
    """
    Attributes:
        layout_of_ranks: That of the uneven gather. These rows may also hold those of earlier, even ones.
        rows_dim: 1 after a transposition, and otherwise 0.
    """

    layout_of_ranks: Layout
    rows_dim: int

    @classmethod
    def of(cls, rows: Tensor, layout: Layout, rows_dim: int = 0) -> "MergedRows":
        """Mark `rows` itself, which must be a new tensor. `as_subclass` would make a view of it."""
        marked: Any = rows
        marked.__class__ = cls
        marked.layout_of_ranks, marked.rows_dim = layout, rows_dim
        _ALIVE[id(marked)] = marked
        return marked

    def __deepcopy__(self, memo: Any) -> Tensor:
        self.make_plain()  # torch copies a subclass only if `new_empty` returns that class
        return copy.deepcopy(self, memo)

    def make_plain(self) -> None:
        _ALIVE.pop(id(self), None)
        del self.layout_of_ranks, self.rows_dim
        self.__class__ = Tensor  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            with as_plain_tensors():
                return func(*args, **(kwargs or {}))
        if any(each not in (cls, Tensor) for each in types):  # another subclass must get its turn
            args, kwargs = apply_to_collection((args, kwargs or {}), cls, plain)
            return func(*args, **kwargs)
        return _apply(func, tuple(args), kwargs or {})


def make_all_plain() -> None:
    """Call this when an evaluation ends. Rows that the user keeps, say for training, need no more watching."""
    for rows in list(_ALIVE.values()):
        rows.make_plain()


@untraced
def _apply(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, tensors = name_of(func), list[Tensor]()
    apply_to_collection((args, kwargs), Tensor, tensors.append)
    rows = next(each for each in tensors if isinstance(each, MergedRows))
    layout, rows_dim = rows.layout_of_ranks, rows.rows_dim
    with as_plain_tensors():
        result = func(*args, **kwargs)
        if name == "__getitem__" and args[0] is rows and rows_dim == 0:
            index = index_of_first_dim(args[1])
            _refuse_cutting_padding(index, len(rows), layout)
            _refuse_index_by_rank(index, rows)
        elif name in _PRODUCTS:
            _refuse_product_with_own_rows(name, [each for each in tensors if not isinstance(each, MergedRows)], rows)
        elif name == "chunk":
            _refuse_chunks_by_rank(result, rows)
        elif name in _ESCAPES:
            _warn_of_escape(layout)
        if type(result) is not Tensor or any(result is each for each in tensors):
            return result
        if name in _TRANSPOSITIONS and rows.ndim == 2:
            return MergedRows.of(result, layout, 1 - rows_dim)
        is_by_row = args[:1] and args[0] is rows and _works_row_by_row(name, args, kwargs, result)
        is_still_rows = is_by_row or _still_has_the_rows(name, result, rows)
        return MergedRows.of(result, layout, rows_dim) if is_still_rows else result


def _works_row_by_row(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> bool:
    """Return whether the operation treats each row by itself, as `rows[:, 0]`, `rows.argmax(1)` and layers do."""
    rows = args[0]
    if rows.rows_dim or result.shape[:1] != rows.shape[:1]:
        return False
    if _LAYERS.fullmatch(name):
        return True
    if rows.ndim < 2:
        return False
    if name == "__getitem__":
        return not indexes_first_dim(args[1])
    return 0 not in (named_dims(args, kwargs, rows.ndim) or {0})


def _still_has_the_rows(name: str, result: Tensor, rows: MergedRows) -> bool:
    if name in JOINS:
        return rows.rows_dim == 0 and result.shape[1:] == rows.shape[1:]
    if name in RESHAPES:
        return rows.rows_dim == 0 and result.ndim > 0 and len(result) in (len(rows), sum(rows.layout_of_ranks.counts))
    return result.shape == rows.shape and (keeps_rows_in_place(name) or name == "normalize")


def _warn_of_escape(layout: Layout) -> None:
    rank_zero_warn(
        f"self.all_gather returned {layout.padding} fewer rows than under stock DDP, because exact evaluation does not "
        "pad the data. Your code makes an array or a list of them, where we cannot see what it does. It must not cut "
        "off a padding that it has computed, nor look for its own rows at `rank * len(rows)`. If it does neither, take "
        "`rows[: len(dataset)]` first, which also ends this warning."
    )


def _refuse_cutting_padding(index: Any, length: int, layout: Layout) -> None:
    if not isinstance(index, slice) or index.start or index.stop is None:
        return
    # Among the few rows of a last step, `rows[:1]` would look like `rows[: len(rows) - padding]`.
    if index.stop == -layout.padding or (index.stop == length - layout.padding and length > len(layout.counts)):
        raise layout.refusal(
            f"So there is no padding to cut off, and this slice would lose {layout.padding} of the real rows. If it is "
            f"there to cut off padding, leave it out. {_OTHERWISE}"
        )


def _are_shifted(rows: MergedRows) -> bool:
    """Return whether these are the rows of a single gather, in which this rank's position by rank is wrong."""
    layout = rows.layout_of_ranks
    return layout.shifts_own_rows and rows.shape[rows.rows_dim] == sum(layout.counts)


def _refuse_index_by_rank(index: Any, rows: MergedRows) -> None:
    if not _are_shifted(rows):  # asked first, since reading an index tensor makes the host wait for the device
        return
    layout = rows.layout_of_ranks
    own = layout.counts[layout.rank]
    by_rank = range(layout.rank * own, (layout.rank + 1) * own)
    if isinstance(index, Tensor):
        is_by_rank = index.shape == (own,) and index.tolist() == list(by_rank)
    else:
        is_by_rank = isinstance(index, slice) and (index.start, index.stop) == (by_rank.start, by_rank.stop)
    if is_by_rank:
        raise layout.refusal(f"{_OWN_ROWS} {_OTHERWISE}")


def _refuse_product_with_own_rows(name: str, others: list[Tensor], rows: MergedRows) -> None:
    """The positions in the product are out of our sight, so we ask before it is made."""
    layout = rows.layout_of_ranks
    if rows.ndim == 2 and _are_shifted(rows):
        own_shape = layout.counts[layout.rank], rows.shape[1 - rows.rows_dim]
        # A transposed tensor of rows is not contiguous, unlike a matrix of weights.
        shapes = [
            each.shape[:: 1 if each.is_contiguous() else -1] for each in others if not isinstance(each, nn.Parameter)
        ]
        if own_shape in shapes:
            raise layout.refusal(
                f"This `{name}` seems to compare a rank's own rows with all rows, and such code usually finds its "
                f"labels by rank. {_OWN_ROWS} {_OTHERWISE}"
            )


def _refuse_chunks_by_rank(parts: Sequence[Tensor], rows: MergedRows) -> None:
    layout, lengths = rows.layout_of_ranks, [part.shape[rows.rows_dim] for part in parts]
    are_runs_of_rows = len(lengths) == len(layout.counts) and sum(lengths) == sum(layout.counts)
    if are_runs_of_rows and lengths != layout.counts and len(set(layout.counts) - {0}) > 1:
        raise layout.refusal(f"So `chunk` does not give each rank's rows back. {_OWN_ROWS} {_OTHERWISE}")
