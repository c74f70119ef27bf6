"""The batches that a rank holds and lends in training, counted as the rank count grows."""

import itertools
import tracemalloc
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.demos.boring_classes import BoringModel

from benchmarks.measure import table
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.data.random_state import PrivateState, RandomState
from lightning_distplug.lockstep.lending import lend
from lightning_distplug.training.feeding.passes import LoaderPass
from lightning_distplug.training.feeding.split_streams import SplitPass
from tests.ranks import QUIET, run_ranks

STEPS, BATCH_BYTES = 5, 4_000_000


class CountedStream:
    """Yields `count` batches, and notes the most that were ever alive at once."""

    def __init__(self, count: int) -> None:
        self._count, self.most_alive = count, 0

    def __iter__(self) -> Iterator[torch.Tensor]:
        alive: Any = weakref.WeakValueDictionary()
        for number in range(self._count):
            batch = alive[number] = torch.full((4, 32), float(number))
            self.most_alive = max(self.most_alive, len(alive))
            yield batch


def batches_alive(ranks: int) -> int:
    """Read one rank's share of a split stream, and hold two batches as Lightning's loop does."""
    stream = CountedStream(STEPS * ranks)
    share = SplitPass(LoaderPass(stream, shows_progress=False), PrivateState(RandomState()), ranks // 2, ranks)
    for _ in itertools.pairwise(share):
        pass
    return stream.most_alive


def lending() -> tuple[int, float]:
    """Rank 0 alone has data. Return how many different batches this rank ran on, and its copies in a loan."""

    class Notes(BoringModel):
        def on_train_batch_start(self, batch: torch.Tensor, batch_idx: int) -> None:
            seen.add(batch[0, 0].item())

    seen: set[float] = set()
    trainer = pl.Trainer(strategy="distplug", accelerator="cpu", devices=dist.get_world_size(), max_epochs=1, **QUIET)
    trainer.fit(Notes(), CountedStream(0 if dist.get_rank() else STEPS))
    batch = bytes(BATCH_BYTES)
    tracemalloc.start()
    lend(Channel(), batch, [0], range(1, dist.get_world_size()))
    return len(seen), tracemalloc.get_traced_memory()[1] / BATCH_BYTES


def report(rank_counts: Sequence[int], quick: bool = False) -> str:
    idle = 2 if quick else 5
    (_, copies), *borrowers = run_ranks(1 + idle, lending)
    alive = ["the most batches alive on a rank", *map(batches_alive, rank_counts)]
    return f"""{table(["a split training stream", *(f"{ranks} ranks" for ranks in rank_counts)], [alive])}

In {STEPS} steps without collectives, a rank sends {idle} idle ranks {sum(count for count, _ in borrowers)} batches to
stand in on. To send them a batch of {BATCH_BYTES / 1e6:.0f} MB, it holds {copies:.1f} copies of that."""
