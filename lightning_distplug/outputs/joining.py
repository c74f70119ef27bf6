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
from lightning_distplug.collectives.payload.containers import refilled
from lightning_distplug.collectives.payload.subclasses import with_metadata
from lightning_distplug.collectives.payload.tree import Tree
from lightning_distplug.outputs.column import Column, Summary
from lightning_distplug.outputs.lists import count_rows, is_rows
from lightning_distplug.outputs.rows import take
from lightning_distplug.outputs.sample_order import Origin
from lightning_distplug.outputs.subclass_rows import metadata_of_all

_CALL = "GatherOutputs"


class _Report(NamedTuple):
    """What a rank with outputs tells the others before any of them moves."""

    structure: str
    columns: dict[str, Summary]
    span: tuple[int, int] | None  # the first and last sample, if this rank's are in order
    indexed: bool
    streamed: bool


class Outputs:
    """One loader's outputs on this rank."""

    def __init__(self, spans_ranks: bool, root: str = "outputs") -> None:
        self._spans_ranks, self._root = spans_ranks, root
        self._skeleton: Tree | None = None
        self._columns: dict[str, Column] = {}
        self._batches: list[tuple[Origin | None, int | None]] = []  # what `add` was told of each that has rows
        self._indices: list[Any] = []  # for each batch, without padding
        self._problem: str | None = None  # kept for `join`, where every rank can raise it

    def add(self, output: Any, origin: Origin | None, known_samples: int | None) -> None:
        if output is None or self._problem or (origin is not None and origin.padding >= (origin.size or 1)):
            return
        try:
            self._keep(output, origin, known_samples)
        except (TypeError, ValueError) as error:
            self._problem = str(error)

    def _keep(self, output: Any, origin: Origin | None, known_samples: int | None) -> None:
        tree = Tree(output, self._root, is_rows)
        if self._skeleton is None:
            self._skeleton = Tree(tree.rebuild(dict.fromkeys(tree.leaves, 0)), self._root, is_rows)
            self._columns = {path: Column(path) for path in sorted(tree.leaves)}
        if odd := tree.leaves.keys() ^ self._columns.keys():
            raise ValueError(f"only some steps return {min(odd)}. Return the same structure from each step, or None.")
        indices, count, padding, _ = origin or Origin(None, None)
        if origin is not None and count is None:  # the dataset made the batch, and its rows share one index
            count = max(map(count_rows, tree.leaves.values()), default=1)
            indices = None if indices is None else np.full(count, indices[0])
        for path, leaf in tree.leaves.items():
            self._columns[path].add(leaf, count, padding, known_samples)
        self._batches.append((origin, known_samples))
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
        joined, is_streamed = {}, all(report.streamed for report in reports.values())
        for path, summary in summaries.items():
            if summary.is_parts:
                joined[path] = self._join_parts(channel, dst, path)
                continue
            sorting = order if summary.per_sample else None
            if order is not None and sorting is None and (summary.per_batch or is_streamed):
                sorting = self._order_of_batches(channel, path)
            _check_rows(path, summary, reordered=order is not None and sorting is None)
            joined[path] = self._join_rows(channel, dst, path, summary, sorting)
        return skeleton.rebuild(joined)

    def _join_rows(self, channel: Channel, dst: Dst, path: str, summary: Summary, order: np.ndarray | None) -> Any:
        column, metadata = self._columns.pop(path, Column(path)), None
        if summary.is_subclass and not summary.is_ragged:
            labels = gather_over(channel, column.labels, call=_CALL, root=path)
            metadata = metadata_of_all(f"{_CALL}: {path}", labels, summary.per_sample, order)
        rows, destination = column.rows(summary), parse_destination(dst)
        del column
        stays = destination.device in (None, CPU)
        if channel.peers or not stays:  # naming the CPU would copy each list once more
            rows = gather_over(channel, rows, dst=destination.rank if stays else dst, call=_CALL, root=path)
        if rows is None or summary.kinds == {"None"}:
            return None
        if order is not None:
            rows = take(rows, order)
        return refilled(summary.empty, rows) if isinstance(summary.empty, list) else with_metadata(rows, metadata)

    def _join_parts(self, channel: Channel, dst: Dst, path: str) -> list[Any]:
        """Join a list such as `[prediction, target]`, which only all batches together have shown to be one."""
        column = self._columns.pop(path, Column(path))
        parts = Outputs(self._spans_ranks, path)
        for entries, (origin, known_samples) in zip(column.lists(), self._batches, strict=True):
            parts.add(dict(enumerate(entries)), origin, known_samples)
            entries.clear()
        return list((parts.join(channel, dst) or {}).values())

    def _order_of_batches(self, channel: Channel, path: str) -> np.ndarray:
        column = self._columns.get(path, Column(path))
        starts = np.array([origin.indices[0] for origin, _ in self._batches], np.int64)  # type: ignore[index, union-attr]
        return gather_over(channel, starts.repeat(np.array(column.counts, np.int64)), call=_CALL).argsort(kind="stable")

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
            streamed=all(origin is not None and origin.streamed for origin, _ in self._batches),
        )

    def _borrow_skeleton(self, channel: Channel, lender: int) -> Tree:
        own = self._skeleton
        lent = own.rebuild(own.leaves) if own is not None and channel.ranks[channel.me] == lender else None
        lent = share(channel, _CALL, lent)[channel.ranks.index(lender)]
        return own or Tree(lent, self._root, is_rows)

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
