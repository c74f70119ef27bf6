"""Merge what the ranks passed to `self.log`, key by key."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_distplug.collectives.agreement import require_same
from lightning_distplug.compat.results import Entry

_REDUCTIONS: dict[str, Any] = {"sum": np.sum, "max": np.max, "min": np.min}


def by_key(entries: Mapping[int, Mapping[str, Entry]], own_rank: int) -> dict[str, dict[int, Entry]]:
    """Return, for each key, the parts that count for this rank, in an order that all ranks share."""
    parts: dict[str, dict[int, Entry]] = {}
    for sender, theirs in entries.items():
        for key, entry in theirs.items():
            parts.setdefault(key, {})[sender] = entry
    mine = {}
    for key in sorted(parts):
        kinds = {sender: entry.metric_attribute or f"a {entry.reduction}" for sender, entry in parts[key].items()}
        require_same(f"self.log: {key}", kinds, "Log a key in the same way on every rank.")
        if shared := {at: entry for at, entry in parts[key].items() if not entry.members or own_rank in entry.members}:
            mine[key] = shared
    return mine


def reduced(parts: Sequence[Entry]) -> float:
    if parts[0].reduction != "mean":
        return float(_REDUCTIONS[parts[0].reduction]([part.value for part in parts]))
    weighted = [part for part in parts if part.weight]  # the mean of no samples is NaN, and must not spread
    return sum(part.value for part in weighted) / sum(part.weight for part in weighted) if weighted else np.nan
