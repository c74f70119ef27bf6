"""Collect what a loader's steps return, and join it across ranks: each sample once, in dataset order."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from lightning_distplug.collectives.agreement import CollectiveError, preparing, require_same, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gather import gather_over
from lightning_distplug.collectives.gather.destination import Dst, parse_destination
from lightning_distplug.collectives.group import CPU
from lightning_distplug.collectives.payload.tree import Tree
from lightning_distplug.outputs.column import Column, Summary, is_rows
from lightning_distplug.outputs.sample_order import Origin

_CALL = "GatherOutputs"


class _Report(NamedTuple):
    """What a rank with outputs tells the others before any of them moves."""

    structure: str
    columns: dict[str, Summary]
    span: tuple[int, int] | None  # the first and last sample, if this rank's are in order
    indexed: bool


class Outputs:
    """One loader's outputs on this rank."""

    def __init__(self, spans_ranks: bool) -> None:
        self._spans_ranks = spans_ranks
        self._skeleton: Tree | None = None
        self._columns: dict[str, Column] = {}
        self._indices: list[Any] = []  # for each batch, without padding
        self._problem: str | None = None  # kept for `join`, where every rank can raise it

    def add(self, output: Any, origin: Origin | None) -> None:
        if output is None:
            return
        tree = Tree(output, "outputs", is_rows)
        if self._skeleton is None:
            self._skeleton = Tree(tree.rebuild(dict.fromkeys(tree.leaves, 0)), "outputs", is_rows)
            self._columns = {path: Column() for path in sorted(tree.leaves)}
        if odd := tree.leaves.keys() ^ self._columns.keys():
            self._problem = f"only some steps return {min(odd)}. Return the same structure from each step, or None."
            return
        indices, count, padding = origin or (None, None, 0)
        if origin is not None and count is None:  # the dataset made the batch, and its rows share one index
            count = max(map(Column.count_rows, tree.leaves.values()), default=1)
            indices, padding = None if indices is None else np.full(count, indices[0]), count * padding
        for path, leaf in tree.leaves.items():
            self._columns[path].add(leaf, count, padding)
        self._indices.append(None if indices is None else indices[: len(indices) - padding])

    def join(self, channel: Channel, dst: Dst) -> Any:
        """Return all ranks' outputs where `dst` says. It lets go of this rank's as they leave."""
        with preparing(channel, _CALL):
            indices = self._local_indices()
            mine = self._report(indices)
        everyone = dict(zip(channel.ranks, share(channel, _CALL, mine), strict=True))
        reports: dict[int, _Report] = {rank: report for rank, report in everyone.items() if report is not None}
        if not reports:
            return None
        structures = {rank: report.structure for rank, report in reports.items()}
        require_same(f"{_CALL}: what a step returns", structures, "Return the same structure from each step, or None.")
        skeleton = self._skeleton if len(reports) == len(everyone) else self._borrow_skeleton(channel, min(reports))
        assert skeleton is not None

        summaries = {
            path: Summary.merge(f"{_CALL}: {path}", {rank: report.columns[path] for rank, report in reports.items()})
            for path in sorted(skeleton.leaves)
        }
        order = self._order(channel, list(reports.values()), indices)
        del indices
        joined = {}
        for path, summary in summaries.items():
            _check_rows(path, summary, reordered=order is not None)
            rows = self._columns.pop(path, Column()).rows(summary)
            if channel.peers or parse_destination(dst).device not in (None, CPU):
                rows = gather_over(channel, rows, dst=dst, call=_CALL, root=path)
            if rows is not None and order is not None and summary.per_sample:
                rows = [rows[index] for index in order.tolist()] if isinstance(rows, list) else rows[order]
            joined[path] = rows if summary.kinds != {"None"} else None
        return skeleton.rebuild(joined)

    def _local_indices(self) -> np.ndarray | None:
        parts, self._indices = self._indices, []
        if any(part is None for part in parts):
            return None
        arrays = (np.arange(part.start, part.stop) if isinstance(part, range) else part for part in parts)
        return np.concatenate([np.empty(0, np.int64), *arrays])

    def _report(self, indices: np.ndarray | None) -> _Report | None:
        if self._problem:
            raise ValueError(self._problem)
        if self._skeleton is None:
            return None
        in_order = indices is not None and len(indices) > 0 and bool((indices[1:] >= indices[:-1]).all())
        return _Report(
            structure=", ".join(self._columns),
            columns={path: column.summary for path, column in self._columns.items()},
            span=(indices[0], indices[-1]) if in_order and indices is not None else None,
            indexed=indices is not None,
        )

    def _borrow_skeleton(self, channel: Channel, lender: int) -> Tree:
        own = self._skeleton
        lent = own.rebuild(own.leaves) if own is not None and channel.ranks[channel.me] == lender else None
        lent = share(channel, _CALL, lent)[channel.ranks.index(lender)]
        return own or Tree(lent, "outputs", is_rows)

    def _order(self, channel: Channel, reports: Sequence[_Report], indices: np.ndarray | None) -> np.ndarray | None:
        """Return what sorts the gathered rows, or `None` if they stay in rank order."""
        spans = [report.span for report in reports if report.span]
        in_order = len(spans) == len(reports) and all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
        if in_order or not all(report.indexed for report in reports):
            return None
        gathered, spans_ranks = gather_over(channel, (indices, [self._spans_ranks]), call=_CALL)
        if channel.peers and not any(spans_ranks) and len(np.unique(gathered)) < len(gathered):
            return None
        return gathered.argsort(kind="stable")


def _check_rows(path: str, summary: Summary, reordered: bool) -> None:
    if summary.per_sample or summary.kinds == {"None"}:
        return
    if summary.holds_padding and not summary.per_batch:
        raise CollectiveError(
            f"{_CALL}: {path} does not have a row for each sample, so the samples that the DistributedSampler "
            "repeated cannot be taken out of it. Return a list with an entry for each sample, "
            'or use strategy="distplug".'
        )
    if summary.holds_padding:
        rank_zero_warn(
            f"{_CALL}: {path} is one value for each batch, and some batches held samples that the DistributedSampler "
            'repeated. Return a value for each sample, or use strategy="distplug".'
        )
    elif reordered and not summary.per_batch:
        rank_zero_warn(
            f"{_CALL}: {path} does not have a row for each sample, so it stays in the order of ranks and steps. "
            "Return a list with an entry for each sample to get dataset order."
        )
