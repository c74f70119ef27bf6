"""The one rule by which the ranks' numbers become one."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import require_same


class _Logged(Protocol):
    @property
    def members(self) -> tuple[int, ...] | None: ...
    @property
    def reduction(self) -> str: ...


_LoggedPart = TypeVar("_LoggedPart", bound=_Logged)


def by_key(logged: Mapping[int, Mapping[str, _LoggedPart]], own_rank: int) -> dict[str, dict[int, _LoggedPart]]:
    """Return, for each key, the parts that count for this rank, in an order that all ranks share."""
    keys = {}
    for key in sorted(set().union(*logged.values())):
        parts = {rank: theirs[key] for rank, theirs in logged.items() if key in theirs}
        kinds = {rank: getattr(part, "metric_attribute", None) or f"a {part.reduction}" for rank, part in parts.items()}
        require_same(f"self.log: {key}", kinds, "Log a key in the same way on every rank.")
        # Ranks may log one key in several groups.
        keys[key] = {rank: part for rank, part in parts.items() if not part.members or own_rank in part.members}
    return keys


def reduced(table: Tensor | Sequence[tuple[float, float]], reduction: str) -> Tensor:
    """Reduce rows of a value and its weight. A row of weight 0 does not count, whatever its value.

    >>> [reduced([(1.0, 3), (5.0, 1), (math.nan, 0)], name).item() for name in ("mean", "sum", "max", "min")]
    [2.0, 6.0, 5.0, 1.0]
    """
    if not isinstance(table, Tensor):
        table = torch.tensor(table, dtype=torch.float64, device="cpu")
    values, weights = table.unbind(1)
    absent = weights == 0
    if reduction == "sum":
        return values.masked_fill(absent, 0).sum()
    if reduction != "mean":
        sign = 1 if reduction == "max" else -1
        return sign * (sign * values).masked_fill(absent, -math.inf).amax()
    # In float64 and from float32 values, equal ones stay as they are: a count such as "step" is not rounded down.
    return values.masked_fill(absent, 0).double() @ weights.double() / weights.sum()


def weighted_mean(parts: Sequence[tuple[Tensor, float | Tensor]]) -> Tensor:
    """The same rule for one rank's values on its device, with no wait for it. It is 0 if no part counts."""
    total = sum(weight for _, weight in parts)
    terms = [
        value.masked_fill(weight == 0, 0) * weight if isinstance(weight, Tensor) else value * weight
        for value, weight in parts
        if isinstance(weight, Tensor) or weight
    ]
    return (sum(terms, torch.zeros_like(parts[0][0])) / (total + (total == 0))).to(parts[0][0].dtype)
