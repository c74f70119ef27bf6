"""Work out where each training loader goes on, also on another rank count or from one rank's place."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import rank_zero_warn

from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.loaders import drawn_order, index_sampler, is_indexed, pads
from lightning_distplug.compat.namespaces import is_ours
from lightning_distplug.compat.resuming import Counters
from lightning_distplug.data.plan import as_stock
from lightning_distplug.data.shard import unpadded
from lightning_distplug.training.feeding.loaders import Loaders
from lightning_distplug.training.feeding.passes import LoaderPass
from lightning_distplug.training.feeding.positions import Continuation, LoaderPosition
from lightning_distplug.training.resume.checkpoint import START_HOOKS, RankPart, StoredPlace

CALL = "a resume"
LIGHTNINGS_WAY = "`DistPlugStrategy(exact_resume=False)` resumes as Lightning does, which repeats some samples"


class Shape(NamedTuple):
    """What a loader's batches depend on. A field is `None` if the loader does not say."""

    samples: Any
    batch_size: Any
    ranks: Any  # among which a DistributedSampler deals single samples


def shape_of(loader: Any) -> Shape:
    source = index_sampler(loader) if is_indexed(loader) else None
    sampler: Any = getattr(source, "sampler", None)
    is_dealt = pads(sampler) and type(source).__name__ == "BatchSampler"
    batch_size = getattr(loader if source is None else source, "batch_size", None)
    samples = sized_len(sampler.dataset if is_dealt else getattr(loader, "dataset", loader))
    return Shape(
        samples, batch_size if isinstance(batch_size, int) else None, sampler.num_replicas if is_dealt else None
    )


def part_of(saved: StoredPlace, rank: int) -> RankPart | None:
    """Return what the checkpoint has of the rank with this number."""
    index = rank - saved["saved_by"]
    return saved["ranks"][index] if 0 <= index < len(saved["ranks"]) else None


def are_alike(channel: Channel, value: Any) -> bool:
    return all(theirs == value for theirs in share(channel, CALL, value))


class LoaderPlan:
    """All ranks make the plan together, and come to the same verdict.

    Attributes:
        counters: Lightning's. If the steps that are left differ from the stored run's, they are numbered anew.
        sample_offset: By how many samples the epoch is then ahead of its steps.
        continuations: One for each loader, or none if the loaders start as they would without a checkpoint.
        has_other_data: Whether the loaders are not those of the checkpoint's run.
    """

    def __init__(
        self,
        saved: StoredPlace,
        trainer: pl.Trainer,
        channel: Channel,
        data: Channel,
        loaders: Loaders,
        restores_random: bool,
    ) -> None:
        self._saved, self._trainer, self._channel, self._data, self._loaders = saved, trainer, channel, data, loaders
        self._restores_random = restores_random
        self.counters, self.sample_offset = Counters(*saved["counters"]), 0  # type: ignore[arg-type]
        self._is_in_epoch = saved["stage"] != START_HOOKS
        self._has_same_ranks = tuple(saved["rank_count"]) == (channel.size, data.size)
        self._has_all_ranks = self._has_same_ranks and len(saved["ranks"]) == channel.size
        self._saver = saved["saved_by"] if self._has_same_ranks else 0
        self._stored_shapes = [Shape(*shape) for shape in saved["shapes"]]
        self._shapes = share(channel, CALL, [shape_of(each.loader) for each in loaders.plain])[self._saver]
        # A loader that holds a rank's own share changes its size with the rank count.
        self._has_own_shares = any(shape.ranks is None for shape in self._shapes)
        sizes, stored_sizes = ([shape.samples for shape in shapes] for shapes in (self._shapes, self._stored_shapes))
        may_differ = self._has_own_shares and not self._has_same_ranks and len(sizes) == len(stored_sizes)
        self.has_other_data = sizes != stored_sizes and not may_differ
        self.continuations = self._continuations()

    def _continuations(self) -> list[Continuation]:
        passes, counters = self._loaders.plain, self.counters
        is_under_way = bool(passes) and self._is_in_epoch and counters.batches > 0 and not counters.is_last_batch
        if self.has_other_data:
            if is_under_way:
                rank_zero_warn(
                    "The training data has changed since the checkpoint, so the rest of this epoch starts with its "
                    "first batch."
                )
            return []
        seeded_alike = self._has_all_ranks or are_alike(self._channel, [each.random.checksums() for each in passes])
        positions = [self._position(index, each, seeded_alike) for index, each in enumerate(passes)]
        if is_under_way:
            is_dealt = len(passes) == 1 and None not in (*self._shapes[0], *self._stored_shapes[0])
            if is_dealt and (self._shapes != self._stored_shapes or self._saved["sample_offset"]):
                return [self._dealt_anew(passes[0], positions[0])]
            if not self._knows_the_rest(positions, seeded_alike):
                self._repeat_epoch_or_refuse()
                return []
        return [Continuation(at, counters.total_batches) for at in positions]

    def _position(self, index: int, own: LoaderPass, seeded_alike: bool) -> LoaderPosition:
        part = part_of(self._saved, self._channel.me) if self._has_same_ranks else None
        stored: Any = (part or self._saved["ranks"][0])["positions"][index]
        at = LoaderPosition(**{name: stored[name] for name in LoaderPosition._fields})
        was_split = self._saved["are_split"][index]
        reads_the_same = self._loaders.are_split[index] or (self._data.size == 1 and was_split)
        if part is None and not reads_the_same:
            at = self._inferred(at, own, seeded_alike)
        return at if self._restores_random else at._replace(starts=[], generators={}, seed=None, worker_states=[])

    def _inferred(self, other: LoaderPosition, own: LoaderPass, seeded_alike: bool) -> LoaderPosition:
        """Return this rank's position from an `other` rank's. All ranks have taken a batch in each step."""
        is_saver = self._channel.me == self._saver
        at = other if seeded_alike or is_saver else other._replace(starts=[own.random.get()], generators={})
        batches = at.batches if at.cycled else (self.counters.batches - at.passed_over) * self._is_in_epoch
        is_over = not self._is_in_epoch or self.counters.is_last_batch
        first = at.first if is_saver else None
        at = at._replace(first=first, first_indices=None, state=None, worker_states=[])
        return at._replace(batches=batches, ended=at.ended and is_over)

    def _knows_the_rest(self, positions: list[LoaderPosition], seeded_alike: bool) -> bool:
        """Return whether the positions say which samples the epoch has left."""
        saved, loaders, shapes, stored_shapes = self._saved, self._loaders, self._shapes, self._stored_shapes
        stored_ranks = saved["rank_count"][1]
        is_one_stream = _is_one_stream(loaders.are_split, self._data.size)
        if is_one_stream and _is_one_stream(saved["are_split"], stored_ranks) and shapes == stored_shapes:
            if not self._has_same_ranks and (length := sized_len(loaders.plain[0])) is not None:
                at_once = getattr(loaders.passes[0], "ranks", 1)
                left = min(length, self._most_steps * at_once) - positions[0].batches
                self._end_after(math.ceil(left / at_once))
        elif self._has_same_ranks and [shape[1:] for shape in shapes] == [shape[1:] for shape in stored_shapes]:
            if not self._has_all_ranks:
                self._require_enough_from_one_rank(seeded_alike)
        elif shapes != stored_shapes or stored_ranks != self._data.size or self._has_own_shares:
            return False
        return True

    def _repeat_epoch_or_refuse(self) -> None:
        """With `Preemptible`, the user has asked for a job that goes on, on whatever ranks it has."""
        problem = (
            f"The checkpoint has the loaders' positions of {self._saved['rank_count'][1]} ranks in mid-epoch, which do "
            f"not say what is left for {self._data.size} with these loaders."
        )
        if not any(is_ours(each, "Preemptible") for each in self._trainer.callbacks):  # type: ignore[attr-defined]
            raise CollectiveError(
                f"{problem} Resume with that run's ranks and batch size, or from a checkpoint of an epoch's end. "
                f"{LIGHTNINGS_WAY}."
            )
        rank_zero_warn(f"{problem} So the job reads this epoch's data from its start, and repeats some samples.")
        self.counters = self.counters._replace(batches=0)

    def _require_enough_from_one_rank(self, seeded_alike: bool) -> None:
        problem = f"The checkpoint was saved after an exception, and has only rank {self._saver}'s place in the data."
        positions: list[Any] = self._saved["ranks"][0]["positions"]
        if any(position["state"] is not None for position in positions):
            raise CollectiveError(f"{problem} Resume from one that `ModelCheckpoint` saved earlier. {LIGHTNINGS_WAY}.")
        if not seeded_alike and not all(each.has_fixed_order for each in self._loaders.plain):
            rank_zero_warn(
                f"{problem} The ranks are not seeded alike, so if their order is random, this epoch repeats some "
                "samples and misses others. A checkpoint that `ModelCheckpoint` saved earlier has all places."
            )

    @property
    def _most_steps(self) -> Any:
        return self._trainer.num_training_batches

    def _end_after(self, steps: int) -> None:
        """Number the steps that are left so that they end where Lightning expects the epoch to."""
        steps = max(steps, 0)
        self.counters = self.counters._replace(batches=self._most_steps - steps, is_last_batch=not steps)

    def _dealt_anew(self, own: LoaderPass, at: LoaderPosition) -> Continuation:
        """A DistributedSampler's order is the same for any rank count, and the steps so far have had its start."""
        (samples, batch_size, ranks), before = self._shapes[0], self._stored_shapes[0]
        source = index_sampler(own.loader)
        done = (
            self._saved["sample_offset"] + (self.counters.batches - at.passed_over) * before.batch_size * before.ranks
        )
        left = max(0, min(samples, self._most_steps * batch_size * ranks) - done)
        left -= left % batch_size * source.drop_last
        self._end_after(math.ceil(left / (batch_size * ranks)))
        self.sample_offset = done - self.counters.batches * batch_size * ranks

        def rest(_: Iterator[Any]) -> Iterator[Any]:
            order = list(itertools.islice(drawn_order(unpadded(source.sampler, 0, 1)), done, done + left))
            return iter(as_stock(order, ranks, batch_size, source.drop_last)[source.sampler.rank])

        # All ranks must draw one order, so all go by the same random states.
        first_rank: Any = self._saved["ranks"][0]["positions"][0]
        at = at._replace(starts=first_rank["starts"] if self._restores_random else [], batches=self.counters.batches)
        at = at._replace(ended=False, state=None, first=None, first_indices=None, passed_over=0)
        return Continuation(at, self.counters.total_batches, rest)


def _is_one_stream(are_split: list[bool], ranks: int) -> bool:
    """Return whether there is one loader, all of which every rank reads. One position then serves any rank count."""
    return are_split == [True] or len(are_split) == ranks == 1
