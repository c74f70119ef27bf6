"""What one rank sends, holds and does at large rank counts and with large datasets."""

import tracemalloc
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import lightning_distplug as dp
from benchmarks import feeding_at_scale
from benchmarks.measure import ms, table
from benchmarks.replicas import comparison_cost
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.transport.slots import slot_bytes
from lightning_distplug.compat.results import StepKey, StepValue
from lightning_distplug.metrics.step_values import StepValues
from tests.ranks import QUIET, run_ranks

RANK_COUNTS = (8, 64, 1024)
LOGGED_KEYS = 10


def size(count: float) -> str:
    units = (1e9, "GB"), (1e6, "MB"), (1e3, "kB")
    unit, name = next(((unit, name) for unit, name in units if count >= unit), (1, "B"))
    return f"{count / unit:.3g} {name}"


def costs(ranks: int) -> dict[tuple[str, str], tuple[float, float]]:
    """Return what the busiest rank sends and holds."""
    header, others = slot_bytes(ranks) * ranks, ranks - 1
    images, even, long, short = 32 * 3 * 224 * 224 * 4, 16384 * 256 * 4, 32768 * 256 * 4, 2048 * 256 * 4
    uneven = long + others * short
    return {
        ("shuffle 32x3x224x224", "ours"): (header + images * others / ranks, 2 * (header + images)),
        ("shuffle 32x3x224x224", "MoCo"): (images * others, images * (2 * ranks + 1)),
        ("gather 16384x256", "ours"): (header + even * others, 2 * header + even * ranks),
        ("gather 16384x256", "MONAI"): (even * others, 2 * even * ranks),
        ("gather 32768x256 and 2048x256", "ours"): (header + long * others, 2 * header + uneven),
        ("gather 32768x256 and 2048x256", "MONAI"): (long * others, long * (ranks + 1) + uneven),
        ("the header of each of these", "ours"): (header, 2 * header),
    }


class _OperationCount(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return function(*args, **(kwargs or {}))


def merging_operations(ranks: int) -> int:
    """Count the tensor operations that merge a step's logged values on a device. The process must have no group."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # registers the backend

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    names, device = [f"score {number}" for number in range(LOGGED_KEYS)], torch.device("meta")
    keys = [StepKey(name, name, "mean", None, True, False, False) for name in names]
    own = {key.name: StepValue(key, torch.ones((), device=device), None) for key in keys}
    values = StepValues(own, None, device)  # type: ignore[arg-type]
    # The last rank has logged only the first key, so that both ways of choosing rows are counted.
    announced = {**dict.fromkeys(range(ranks - 1), values.announced), ranks - 1: {names[0]: values.announced[names[0]]}}
    with _OperationCount() as operations:
        merged = values.merge(Channel(None), announced, in_place=False)
    dist.destroy_process_group()
    assert len(merged) == LOGGED_KEYS
    return operations.count


class _MeasuresAtItsFirstStep(pl.LightningModule):
    def validation_step(self, batch: torch.Tensor) -> None:
        self.peak = tracemalloc.get_traced_memory()[1]
        raise StopIteration  # ends Lightning's loop


def planning_bytes(samples: int) -> int:
    """Return this rank's peak of Python's and numpy's memory, from `with_lengths` to an evaluation's first step."""
    lengths, module = np.random.default_rng(0).integers(1, 512, samples), _MeasuresAtItsFirstStep()
    for count in (64 * dist.get_world_size(), samples):  # the first run imports what is needed
        trainer = pl.Trainer(accelerator="cpu", devices=dist.get_world_size(), strategy="distplug", **QUIET)
        tracemalloc.start()
        trainer.validate(module, dp.with_lengths(DataLoader(range(count), 32), lengths[:count]), verbose=False)
        tracemalloc.stop()
    return module.peak


def measured_costs(quick: bool) -> str:
    (operations,) = run_ranks(1, lambda: list(map(merging_operations, RANK_COUNTS)), backend=None)
    comparisons = [f"{ms(seconds)} ms / {size(received)}" for seconds, received in map(comparison_cost, RANK_COUNTS)]
    rows = [
        [f"merging a step's {LOGGED_KEYS} logged values on a device, tensor operations", *operations],
        ["comparing 300 weight tensors with rank 0's, time / received", *comparisons],
    ]
    samples = 100_000 if quick else 10_000_000
    first, second = run_ranks(2, planning_bytes, samples, deadline=900)
    return "\n\n".join(
        [
            "Measured on one rank. The other ranks' messages are played back.",
            table(["work, per rank", *(f"{ranks} ranks" for ranks in RANK_COUNTS)], rows),
            f"On two ranks, an evaluation of {samples:,} samples in batches of 32 with `with_lengths` takes at most "
            f"{size(first)} on rank 0, which sorts the samples, and {size(second)} on the other. That is Python's and "
            "numpy's memory up to the first step, the lengths included.",
        ]
    )


def run(devices: str = "cpu", quick: bool = False) -> str:
    by_count = [costs(ranks) for ranks in RANK_COUNTS]
    rows = [[*key, *(" / ".join(map(size, each[key])) for each in by_count)] for key in by_count[0]]
    return "\n\n".join(
        [
            "Calculated, not measured: what the busiest rank sends / holds. The shuffle is counted as on a GPU, where "
            "it sorts rows into one extra buffer before and after the all-to-all. Headers are in host memory.",
            table(["work, per rank", "method", *(f"{ranks} ranks" for ranks in RANK_COUNTS)], rows),
            "A gather cannot hold less than its result. In the uneven one, only our rank 0 sends that much, and the "
            "others a sixteenth of it; with padding, every rank does.",
            measured_costs(quick),
            feeding_at_scale.report(RANK_COUNTS, quick),
        ]
    )
