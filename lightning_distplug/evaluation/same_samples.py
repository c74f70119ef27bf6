"""Fingerprints of the samples that this rank has seen in one run, where other ranks may have the same."""

from collections.abc import Hashable, Iterable, Sequence

from torch import nn

from lightning_distplug.compat.metrics import update_counts
from lightning_distplug.evaluation.passes import EvaluationPass


class SameSamples:
    """`place` serves where the samples say nothing. It is the same on tensor-parallel peers, and else `None`."""

    def __init__(
        self, passes: Sequence[EvaluationPass], is_sequential: bool, module: nn.Module, place: Hashable
    ) -> None:
        self._place = place
        self._fingerprints, self._is_sequential = [each.fingerprint for each in passes], is_sequential
        self._module = module
        self._updates: dict[int, dict[int, int]] = {}  # of each metric, when each loader began

    def start_loader(self, index: int) -> None:
        if index not in self._updates and any(self._fingerprints):
            self._updates[index] = update_counts(self._module)

    def of_loader(self, index: int | None) -> Hashable:
        """`None` asks for all loaders."""
        is_one = index is not None and self._is_sequential
        return self._of([index] if is_one else range(len(self._fingerprints)))  # type: ignore[list-item]

    def of_metric(self, metric: object) -> Hashable:
        """Of the loaders that have updated it. If it is not the module's, any may have."""
        counts = [each.get(id(metric)) for each in self._updates.values()]
        if None in counts or not counts or not self._is_sequential:
            return self._of(self._updates if self._is_sequential else range(len(self._fingerprints)))
        ends = [*counts[1:], getattr(metric, "update_count", None)]
        return self._of(index for index, start, end in zip(self._updates, counts, ends, strict=True) if start != end)

    def _of(self, loaders: Iterable[int]) -> Hashable:
        values = tuple(None if (each := self._fingerprints[index]) is None else each.value for index in loaders)
        return values if values and None not in values else self._place
