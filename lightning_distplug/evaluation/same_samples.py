"""Count a loader once if every rank has evaluated all of it.

Equal batches prove nothing by themselves: a module may take its own slice of each batch, or use the batch only as a
step counter and make its own data. So the ranks also compare all that they made of the batches. The decision holds for
all of a loader's logged values and metrics together, because a ratio of two sums is wrong if only one is halved.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import lightning.pytorch as pl
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection

from lightning_distplug.collectives.agreement import preparing, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.metrics import is_metric, states_agree, states_on_host
from lightning_distplug.data.fingerprint import fingerprint_of
from lightning_distplug.evaluation.assignment import AssignedLoader
from lightning_distplug.evaluation.own_state import OwnState, attributes_of, nested_values, users_objects
from lightning_distplug.evaluation.passes import EvaluationPass
from lightning_distplug.warn_once import WarnOnce

_CALL = "exact evaluation"


class SameSamples:
    """Says which ranks are copies of each other in one run. Ranks with equal keys are, unless the key is `None`.

    Args:
        place: The key where nothing is proved. Tensor-parallel peers share one, and otherwise it is `None`.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        loaders: Sequence[tuple[AssignedLoader, EvaluationPass]],
        is_sequential: bool,
        place: Hashable,
        warn: WarnOnce,
    ) -> None:
        self._trainer, self._is_sequential, self._place, self._warn = trainer, is_sequential, place, warn
        self._parts = [part for part, _ in loaders]
        self._fingerprints = [each.fingerprint for _, each in loaders]
        self._counted_once: dict[int, Hashable] = {}  # this rank's key, for each loader that has copies
        self._updated_by: dict[int, set[int]] = {}  # the loaders that have updated each metric, by its `id`
        self._updates: dict[int, int | None] = {}  # each metric's count, when a loader last started or ended
        self._collections: dict[int, list[Any]] = {}  # the members of the `MetricCollection` that a metric is in
        self._running: int | None = None
        self._state_before: OwnState | None = None

    def start_loader(self, index: int) -> None:
        """Call this before each step. It acts before a loader's first."""
        if index != self._running and any(self._fingerprints):
            self._running, self._state_before = index, OwnState(self._trainer)
            self._find_metrics()

    def end_loader(
        self, index: int, batches: Sequence[Hashable], logged: Callable[[], dict[str, float]], channel: Channel
    ) -> None:
        """Decide whether a loader counts once. All ranks call this together.

        Args:
            batches: What `batches_of` has returned on each rank.
            logged: Returns this rank's own values of the loader.
        """
        if not any(self._fingerprints):
            return
        updated = self._note_updates(index)
        parts = [self._parts[each] for each in self._combined_with(index)]
        if not all(part.may_have_copies and isinstance(part.unwrapped_loader, DataLoader) for part in parts):
            return
        keys = list(zip(*(part.expected_copies for part in parts), strict=True))
        originals = [keys.index(key) for key in keys]  # for each rank, the first that should have the same samples
        if None in batches or any(batches[rank] != batches[first] for rank, first in enumerate(originals)):
            return
        with preparing(channel, _CALL):
            own = logged(), [states_on_host(metric) for metric in updated], self._changed_attributes()
        results = share(channel, _CALL, own)
        if all(states_agree(results[rank], results[first]) for rank, first in enumerate(originals) if rank != first):
            self._counted_once[index] = keys[channel.me]

    def batches_of(self, index: int | None) -> Hashable:
        """Return a fingerprint of the batches of one loader, or with `None` of all, if others may have the same."""
        fingerprints = [self._fingerprints[each] for each in self._combined_with(index)]
        values = tuple(None if each is None else each.value for each in fingerprints)
        return values if values and None not in values else None

    def key_of_batches(self, index: int | None) -> Hashable:
        return self.batches_of(index) or self._place

    def key_of_loader(self, index: int | None) -> Hashable:
        """`None` asks for all loaders together."""
        every_loader = range(len(self._parts) if self._is_sequential else 1)
        return self._key(every_loader if index is None else [index])

    def key_of_metric(self, metric: object) -> Hashable:
        if not self._counted_once:
            return self._place
        if id(metric) in self._updates and self._updates[id(metric)] == self._update_count(metric):
            return self._key(sorted(self._updated_by.get(id(metric), ())))
        if self._running is None:
            self._warn(
                "Every rank has evaluated the same batches, so their logged values count once. A "
                f"{type(metric).__name__} still counts them on every rank, as under stock DDP, because it is not an "
                "attribute of the module or of a callback, or was updated after the steps. Make it one and update it "
                "in the steps, or shard the data."
            )
        return self._place

    def _key(self, loaders: Iterable[int]) -> Hashable:
        keys = tuple(self._counted_once.get(index) for index in loaders)
        return keys if keys and None not in keys else self._place

    def _combined_with(self, index: int | None) -> Sequence[int]:
        """Return the loaders whose batches the steps of loader `index` get."""
        return [index] if index is not None and self._is_sequential else range(len(self._parts))

    def _find_metrics(self) -> list[Any]:
        """Return the metrics of the module and the callbacks, and note how often each has been updated."""
        found = {id(each): each for each in _reachable(self._trainer)}.values()
        collections = [list(filter(is_metric, each.modules())) for each in found if isinstance(each, MetricCollection)]
        self._collections = {id(metric): members for members in collections for metric in members}
        metrics = list(filter(is_metric, found))
        self._updates = {id(metric): self._update_count(metric) for metric in metrics}
        return metrics

    def _update_count(self, metric: object) -> int | None:
        """Of metrics that share their states, a collection updates only one, and gives the others its count later."""
        if members := self._collections.get(id(metric)):
            return max(member.update_count for member in members)
        return getattr(metric, "update_count", None)

    def _note_updates(self, index: int) -> list[Any]:
        """Return the metrics that the loader has updated. MONAI's do not count their updates, so all may have been."""
        has_run, self._running, before = self._running == index, None, self._updates
        metrics, now = self._find_metrics(), self._updates
        updated = [each for each in metrics if now[id(each)] is None or now[id(each)] != before.get(id(each), 0)]
        for metric in updated if has_run else ():
            self._updated_by.setdefault(id(metric), set()).add(index)
        return updated

    def _changed_attributes(self) -> list[Any]:
        """Describe the numbers and lists that the steps have changed in the module, which a hook may yet log."""
        assert self._state_before is not None
        return [
            value if isinstance(value, int | float) else fingerprint_of(value if isinstance(value, list) else [value])
            for owner, _, value in self._state_before.changes()
            if isinstance(owner, nn.Module)
        ]


def _reachable(trainer: pl.Trainer) -> Iterator[Any]:
    """Yield the submodules, and whatever the user's module and callbacks keep in attributes and plain containers."""
    yield from trainer.lightning_module.modules()
    for owner in users_objects(trainer):
        for attribute in attributes_of(owner).values():
            for value in nested_values(attribute):
                yield from value.modules() if isinstance(value, nn.Module) else [value]
