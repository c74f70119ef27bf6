"""`exact_predict`: number the batches as one device does, and give every rank all predictions."""

from collections import namedtuple
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from lightning_distplug.adapters.pytorch_forecasting import lists_of_batches
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.copies import without_copies
from lightning_distplug.collectives.gather import gather_over
from lightning_distplug.component import Groups
from lightning_distplug.data.fingerprint import fingerprint_of
from lightning_distplug.evaluation.assignment import Assignment
from lightning_distplug.evaluation.regrouping import in_dataset_order


class Predictions:
    def __init__(self, loop: Any, groups: Groups, assignment: Assignment) -> None:
        self._loop, self._assignment = loop, assignment
        self._channel, self._data = Channel(groups.control), Channel(groups.data)
        self._fingerprints: Sequence[Sequence[Hashable]] = ()
        self._steps: list[tuple[int, int]] = []  # the loader and the batch's number, for each of this rank's steps

    def number(self, loader: int, step: int) -> int:
        part = self._assignment.parts[loader]
        if part.shard is None:  # lengths are unknown, so the ranks' batches count in turn
            return step * self._data.size + self._data.me
        return part.batches_before + step

    def add_step(self, loader: int, step: int) -> None:
        self._steps.append((loader, self.number(loader, step)))

    def join(self, fingerprints: Sequence[Sequence[Hashable]]) -> None:
        """`fingerprints` has, for each rank, one of each loader's samples."""
        self._fingerprints = fingerprints
        for loader, lists in enumerate(self._loop.lists_of_batches()):
            for each in lists:
                self._join(each, [step for step in self._steps if step[0] == loader])
        for callback in self._loop.trainer.callbacks:  # type: ignore[attr-defined]
            for each in lists_of_batches(callback):
                self._join(each, self._steps)
        self._steps = []

    def _join(self, entries: list[Any], steps: list[tuple[int, int]]) -> None:
        classes = LocalClasses()
        samples = [self._sorted_samples(*step) for step in steps]
        own = list(zip(steps, map(classes.pack, entries), samples, strict=False))  # a list that is not in use is empty
        by_rank = gather_over(self._channel, own, concat=False, call="exact_predict", root="a prediction")
        entries.clear()
        for loader, part in enumerate(self._assignment.parts):
            shares = [[batch for batch in each if batch[0][0] == loader] for each in by_rank]
            fingerprints = {rank: each[loader] or self._place_of(rank) for rank, each in enumerate(self._fingerprints)}
            kept = (each for rank in without_copies(fingerprints, partial(_agree, shares)) for each in shares[rank])
            batches = sorted(kept, key=lambda each: each[0])
            outputs = [classes.unpack(each[1]) for each in batches]
            if part.lengths is not None:
                outputs = in_dataset_order(outputs, [each[2] for each in batches], part.shard.batch_size)  # type: ignore[arg-type, union-attr]
            entries += outputs

    def _place_of(self, rank: int) -> int:
        """Tensor-parallel peers share theirs."""
        return rank * self._data.size // self._channel.size

    def _sorted_samples(self, loader: int, number: int) -> Sequence[int]:
        part = self._assignment.parts[loader]
        return () if part.lengths is None or part.shard is None else part.shard[number - part.batches_before]


def _agree(shares: list[list[Any]], first: int, second: int) -> bool:
    return fingerprint_of(each[1] for each in shares[first]) == fingerprint_of(each[1] for each in shares[second])


class _Packed(NamedTuple):
    name: str
    fields: tuple[str, ...]
    values: list[Any]


class LocalClasses:
    """Namedtuples whose class is made inside a function, as pytorch-forecasting's outputs are, cannot be pickled."""

    def __init__(self) -> None:
        self._own: dict[tuple[str, tuple[str, ...]], Any] = {}

    def pack(self, node: Any) -> Any:
        kind = type(node)
        if isinstance(node, tuple) and hasattr(kind, "_fields") and "<locals>" in kind.__qualname__:
            self._own[kind.__name__, kind._fields] = kind
            return _Packed(kind.__name__, kind._fields, list(map(self.pack, node)))
        return _mapped(self.pack, node)

    def unpack(self, node: Any) -> Any:
        if not isinstance(node, _Packed):
            return _mapped(self.unpack, node)
        kind: Any = self._own.get(node[:2]) or namedtuple(node.name, node.fields)  # a rank without steps has met none
        return kind._make(map(self.unpack, node.values))


def _mapped(function: Callable[[Any], Any], node: Any) -> Any:
    if type(node) is dict:
        return {key: function(value) for key, value in node.items()}
    return type(node)(map(function, node)) if type(node) in (list, tuple) else node
