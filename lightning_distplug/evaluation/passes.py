"""What the loop iterates over in the place of the loaders that the user sees."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_distplug.data.fingerprint import Fingerprint
from lightning_distplug.evaluation.assignment import Assignment


class EvaluationPass:
    """One loader's batches for this rank.

    Args:
        on_start: Called before the loader is started.
        before_end: Called before the ranks choose how to cut the loader's last samples. All ranks meet in it.
    """

    def __init__(
        self,
        assignment: Assignment,
        index: int,
        loader: Any,
        on_start: Callable[[int], None],
        before_end: Callable[[int], None],
    ) -> None:
        self._assignment, self._index, self._part = assignment, index, assignment.parts[index]
        self._on_start, self._before_end = on_start, before_end
        self.is_planned = self._part.shard is not None
        self.loader = loader if self._part.shard is None else self._part.shard.loader(loader)
        self.fingerprint: Fingerprint | None = None

    def __len__(self) -> int:
        steps = self._assignment.steps_of(self._part) if self.is_planned else len(self.loader)
        if steps is None:
            raise TypeError("The sampler has no length.")
        return steps

    def follow_changes(self) -> None:
        """Take over what the user has set on the loader, such as another `collate_fn`."""
        if self._part.changes is not None:
            self._part.changes.apply_to(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self._on_start(self._index)
        self.follow_changes()
        batches = self._planned(iter(self.loader)) if self.is_planned else iter(self.loader)
        return batches if self.fingerprint is None else map(self._seen, batches)

    def _seen(self, batch: Any) -> Any:
        assert self.fingerprint is not None
        self.fingerprint.add(batch)
        return batch

    def _planned(self, batches: Iterator[Any]) -> Iterator[Any]:
        part, shard = self._part, self._part.shard
        assert shard is not None
        for steps, batch in enumerate(batches, 1):
            if not shard.was_iterated:
                raise ValueError(
                    f"{type(self.loader).__name__} does not draw from its `batch_sampler` when it is iterated, so "
                    "every rank would see all data. Use a plain DataLoader, or `DistPlugStrategy(exact_eval=False)`."
                )
            yield batch
            if part.other_end is not None and steps == part.other_end.first_step:
                self._before_end(self._index)
                if self._assignment.choose_end(self._index):
                    break
        else:
            return
        # Workers have loaded the last batch as it was first cut, so the loader starts again.
        if shard.first < len(self):
            with torch.random.fork_rng(devices=[]):
                batches = iter(self.loader)
            yield from batches
