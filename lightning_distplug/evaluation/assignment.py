"""Decide, before each run of a loop, which batches of each loader this rank gets."""

import itertools
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from lightning.fabric.utilities.data import sized_len

from lightning_distplug.collectives.agreement import agree, preparing, require_same, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.compat.loaders import set_sampler_epoch
from lightning_distplug.compat.loops import ObservedLoop
from lightning_distplug.compat.trainer_state import shards_data
from lightning_distplug.sharding.shard import Shard, even_runs, shard_loader, split_for

_CALL = "exact evaluation"


class Dealer:
    def __init__(self, loop: ObservedLoop) -> None:
        self._loop = loop
        self._prepared: list[Shard | None] = []
        self._wanted: list[int | float] = []  # how many of one device's batches are run
        self.shards: list[Shard | None] = []  # `None` for a loader that is left as it is

    def prepare_loader(self, loader: Any, as_on_one_device: Callable[[Any], Any]) -> Any:
        loader, shard = shard_loader(loader, as_on_one_device, shards_data(self._loop.trainer))
        self._prepared.append(shard)
        return loader

    def on_loaders_prepared(self) -> None:
        self.shards, self._prepared = self._prepared, []
        channel, counts, limit = Channel(), self._loop.batch_counts, self._loop.limit
        sizes = [
            f"{sized_len(shard.loader.dataset)} samples" if shard is not None else "not sharded"
            for shard in self.shards
        ]
        reports = share(channel, _CALL, (sizes, counts))
        require_same(
            "The evaluation data",
            {rank: str(theirs).replace("'", "") for rank, (theirs, _) in enumerate(reports)},
            "Give all ranks the same loaders, or set `use_distributed_sampler=False` if each has its own share.",
        )
        self._wanted = list(counts)
        for index, shard in enumerate(self.shards):
            if shard is not None and isinstance(limit, int):  # Lightning counts such a limit for each rank
                length = sized_len(shard)
                self._wanted[index] = min(limit * channel.size, math.inf if length is None else length)
            if shard is not None and math.isfinite(self._wanted[index]):
                counts[index] = len(even_runs(range(int(self._wanted[index])), channel.size)[channel.me])
            # At a count of 0, Lightning would skip the loop and checkpoint at other times than the other ranks.
            counts[index] = max(counts[index], int(any(theirs[index] for _, theirs in reports)))

    def deal(self) -> None:
        """Hand out rank 0's batches: a random sampler gives each rank others."""
        shards = {index: shard for index, shard in enumerate(self.shards) if shard is not None}
        if not shards:
            return
        channel = Channel()
        with preparing(channel, _CALL):
            hands = self._hands(shards, channel.size)  # on all ranks, so that their RNGs advance alike
            parcels = [[pickled(hand, "a sampler's indices")] if channel.me == 0 else [] for hand in hands]
        mine = pickle.loads(agree(channel, _CALL, {}, (), parcels).payloads[0])
        for (index, shard), batches in zip(shards.items(), mine, strict=True):
            shard.batches, shard.was_iterated = batches, False
            self._loop.batch_counts[index] = max(len(batches), min(1, self._wanted[index]))

    def _hands(self, shards: dict[int, Shard], ranks: int) -> list[Sequence[Sequence[Any]]]:
        """Return each rank's batches of each sharded loader."""
        loop = self._loop
        runs: list[Sequence[Sequence[Any]]] = []
        # Loaders that are combined into one batch must stay aligned, step by step.
        aligned = not loop.is_sequential and len(shards) == len(self.shards) and math.isfinite(max(self._wanted))
        for index, shard in shards.items():
            set_sampler_epoch(shard.loader, loop.trainer.current_epoch)
            wanted = (min if loop.combination == "min_size" else max)(self._wanted) if aligned else self._wanted[index]
            batches: Sequence[Any] = shard.select(shard.list_all(int(wanted) if math.isfinite(wanted) else None))
            if aligned:
                if loop.combination == "max_size_cycle":
                    batches = list(itertools.islice(itertools.cycle(batches), int(wanted)))
                # Padded, so that a shorter loader is cut at the same steps.
                by_step = even_runs([*batches, *[None] * (int(wanted) - len(batches))], ranks)
                runs.append([[batch for batch in run if batch is not None] for run in by_step])
            else:
                runs.append(even_runs(split_for(batches, ranks) if shard.yields_lists else batches, ranks))
        return list(zip(*runs, strict=True))
