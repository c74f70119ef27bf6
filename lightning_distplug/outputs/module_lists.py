"""The lists that `GatherLists` manages in one run: follow them through the steps, and join them across ranks."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import lightning.pytorch as pl

from lightning_distplug.collectives.agreement import CollectiveError, preparing, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.gather import gather_over
from lightning_distplug.compat.loaders import is_indexed, pads
from lightning_distplug.compat.loops import observer_of
from lightning_distplug.compat.sharded import mesh_groups
from lightning_distplug.compat.trainer_state import active_loaders, group_of
from lightning_distplug.data.digests import digest
from lightning_distplug.data.fingerprint import fingerprint_of
from lightning_distplug.data.shard import sampler_of, shard_of
from lightning_distplug.data.whole_tensors import made_whole
from lightning_distplug.outputs.growing_list import Additions, GrowingList, Place, in_step_order
from lightning_distplug.outputs.reader import Reader, copies_among, readers_of
from lightning_distplug.warn_once import WarnOnce

_CALL = "GatherLists"


class _Report(NamedTuple):
    """What a rank tells the others before any entry moves.

    Attributes:
        additions: For each name.
        earlier_digests: For each name, of the entries that were there before the steps.
        fingerprints: For each loader that other ranks may have read too, of its samples and of the entries.
    """

    additions: dict[str, Additions]
    earlier_digests: dict[str, str | None]
    fingerprints: dict[int, tuple[Hashable, Hashable]]


class ModuleLists:
    """A step lasts until the next one starts, so that it includes the module's batch-end hook."""

    def __init__(self, trainer: pl.Trainer, names: Sequence[str]) -> None:
        self._trainer, self._names = trainer, names
        self._warn = WarnOnce()
        self._records: dict[str, GrowingList] = {}  # empty until the first step after a gather
        self._place: Place | None = None  # of the running step, if its entries count
        self._readers: list[Reader] = []  # one for each loader of an evaluation, and none in training
        self._steps: Counter[int] = Counter()  # by loader
        self._repeats_samples = False

    def start_step(self, loader: int) -> None:
        if not self._steps:
            self._repeats_samples = any(map(_repeats_samples, active_loaders(self._trainer)[0]))
        self._go_on_with(Place(loader, self._position(loader)))
        self._steps[loader] += 1

    def start_evaluation(self) -> None:
        self._readers = readers_of(self._trainer, _CALL)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """A stand-in may also run in the middle of a real step, which then goes on."""
        interrupted = self._place
        self._go_on_with(None)
        try:
            yield
        finally:
            self._go_on_with(interrupted)

    def gather(self) -> None:
        """Put all ranks' entries in the place of those that this rank's steps have added. All ranks call this."""
        self._go_on_with(None)
        records, readers, self._records, self._readers = self._records, self._readers, {}, []
        self._steps.clear()
        # Tensor-parallel peers run the same batches, so each of them gathers among ranks with other samples.
        data_group = mesh_groups(self._trainer)[0]
        channel = Channel.open(data_group)
        entries = {name: record.counted_entries(self._list(name)) for name, record in records.items()}
        if data_group is not group_of(self._trainer):
            entries = made_whole(entries)
        with preparing(channel, _CALL):
            report = self._report(records, readers)
        reports: list[_Report] = share(channel, _CALL, report)
        additions = {name: [each.additions[name] for each in reports] for name in self._names}
        for name in self._names:
            self._check(name, additions[name], [each.earlier_digests[name] for each in reports])

        own = {f"self.{name}": entries[name] for name in self._names}
        by_rank = gather_over(channel, own, concat=False, call=_CALL, root=None)
        left_out = _copies(reports)
        for name in self._names:
            joined = in_step_order(additions[name], [each[f"self.{name}"] for each in by_rank], left_out)
            # A rank without steps has missed the step in which the others cleared the list.
            was_cleared = any(each.was_cleared for each in additions[name])
            self._replace(name, 0 if was_cleared else additions[name][channel.me].earlier, joined)

    def gather_in_step(self) -> None:
        """Gather, and count what the running step's later hooks add ahead of the next step's entries."""
        running = self._place
        self.gather()
        if running is not None:
            self._go_on_with(running._replace(position=-1))

    def _go_on_with(self, place: Place | None) -> None:
        """End the running step, and start the one at `place`."""
        for name, record in self._records.items():
            record.end_step(self._list(name), self._place)
        self._records = self._records or {name: GrowingList(self._list(name)) for name in self._names}
        self._place = place

    def _position(self, loader: int) -> int:
        """Return a number that sorts the next step among all ranks' as one device would run them."""
        step = self._steps[loader]
        shard = shard_of(self._readers[loader].loader) if self._readers else None
        if shard is None or not shard.is_in_dataset_order or step >= len(shard.planned()):
            return step
        batch = shard.planned()[step]
        return int(batch[0] if shard.yields_lists else batch)

    def _list(self, name: str) -> list[Any]:
        value = getattr(self._trainer.lightning_module, name, None)
        return value if isinstance(value, list) else []  # a hook may make the list later, or have turned it to a tensor

    def _replace(self, name: str, start: int, entries: list[Any]) -> None:
        module = self._trainer.lightning_module
        if isinstance(own := getattr(module, name, None), list):
            own[start:] = entries  # in place, since a callback may hold the list too
        elif entries:  # the first step makes the list, and this rank has had none
            setattr(module, name, entries)

    def _report(self, records: dict[str, GrowingList], readers: Sequence[Reader]) -> _Report:
        additions = {name: record.additions for name, record in records.items()}
        digests = {name: digest(self._list(name)[: each.earlier]) for name, each in additions.items()}
        fingerprints = {}
        for loader, reader in enumerate(readers):
            if reader.may_have_copies:
                added = [record.counted_entries(self._list(name), loader) for name, record in records.items()]
                fingerprints[loader] = self._samples(loader, reader) if any(added) else None, fingerprint_of(added)
        return _Report(additions, digests, fingerprints)

    def _samples(self, loader: int, reader: Reader) -> Hashable:
        """Return a key that ranks share if they are copies of each other in this loader, or else `None`."""
        if self._trainer.predicting:
            return reader.fingerprint
        # The lists must count a loader as often as its logged values and metrics do.
        return observer_of(self._trainer).same_samples.key_of_loader(loader)

    def _check(self, name: str, additions: Sequence[Additions], earlier_digests: Sequence[str | None]) -> None:
        if any(each.was_trimmed for each in additions):
            raise CollectiveError(
                f"{_CALL}: a step has removed or replaced some entries of self.{name} and kept others, so we cannot "
                "tell which are new. Steps may append to the list, extend it or clear it. Trim or sort it in an "
                "epoch-end hook."
            )
        was_cleared = any(each.was_cleared for each in additions)
        earlier = {(each.earlier, theirs) for each, theirs in zip(additions, earlier_digests, strict=True)}
        if len(earlier) > 1 and not was_cleared:
            self._warn(
                f"{_CALL}: self.{name} has entries that differ between the ranks and that no step has added to it. "
                "They stay as they are on each rank. Add entries in a step or a batch hook, and to this list itself "
                "rather than to lists inside it."
            )
        if self._repeats_samples and any(each.steps for each in additions) and not self._trainer.sanity_checking:
            self._warn(
                f"{_CALL}: the samples do not divide among the ranks, so the DistributedSampler has repeated some, and "
                f'self.{name} holds their entries twice. To have each sample once, use strategy="distplug" for '
                'evaluation, or strategy="distplug_exact" for training too.'
            )


def _copies(reports: Sequence[_Report]) -> set[tuple[int, int]]:
    """Return each pair of a rank and a loader for which a lower rank has had the same samples and the same entries."""
    pairs = set()
    for loader in reports[0].fingerprints:
        samples, entries = zip(*(each.fingerprints.get(loader, (None, None)) for each in reports), strict=True)
        pairs |= {(rank, loader) for rank in copies_among(samples, entries, _CALL)}
    return pairs


def _repeats_samples(loader: Any) -> bool:
    sampler = sampler_of(loader) if is_indexed(loader) and shard_of(loader) is None else None
    return pads(sampler) and sampler.total_size > len(sampler.dataset)  # type: ignore[union-attr]
