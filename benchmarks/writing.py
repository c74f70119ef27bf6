"""What it costs to keep a run's outputs: `WriteOutputs` beside `torch.save`, and `GatherOutputs` beside `gather`."""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_distplug as dp
from benchmarks.measure import Machine, median_times, ms, peak_bytes, table, worst
from tests.ranks import QUIET

WIDTH, BATCH = 384, 256
_FOLDERS = (f"run{number}" for number in itertools.count())  # the same on all ranks


class Encoder(pl.LightningModule):
    def __init__(self, blocks: int) -> None:
        super().__init__()
        block = (
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)) for _ in range(blocks)
        )
        self.net = nn.Sequential(*block)

    def predict_step(self, ids: Tensor) -> dict[str, Any]:
        embedding = self.net(torch.rand(len(ids), WIDTH, device=self.device))
        return {"embedding": embedding, "name": [f"sample {each}" for each in ids.tolist()]}


class SaveEachBatch(BasePredictionWriter):
    def __init__(self, folder: str) -> None:
        super().__init__("batch")
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def write_on_batch_end(
        self,
        trainer: pl.Trainer,
        _: Any,
        prediction: Any,
        indices: Sequence[int] | None,
        batch: Any,
        step: int,
        *__: Any,
    ) -> None:
        torch.save({"index": indices, **prediction}, self.folder / f"{trainer.global_rank}-{step}.pt")


WRITERS = {"no writer": None, "WriteOutputs": dp.WriteOutputs, "torch.save": SaveEachBatch}


def predict(machine: Machine, model: Encoder, rows: int, writer: str) -> str:
    folder, make = next(_FOLDERS), WRITERS[writer]
    trainer = pl.Trainer(strategy="distplug", callbacks=make and make(folder), **machine.trainer_args(), **QUIET)
    trainer.predict(model, DataLoader(range(rows), BATCH), return_predictions=False)
    return folder


def time_writers(_: torch.device, machine: Machine, blocks: int, rows: int, rounds: int) -> dict[str, float]:
    model = Encoder(blocks)
    (read,) = dp.read_outputs(predict(machine, model, 600, "WriteOutputs"))
    assert read["name"] == [f"sample {each}" for each in range(600)]
    return median_times({name: partial(predict, machine, model, rows, name) for name in WRITERS}, rounds)


def times(machine: Machine, quick: bool) -> str:
    rows, (ranks,) = [], machine.rank_counts([2])
    for name, blocks, count in [("6 MLP blocks", 6, 16_384), ("none", 0, 32_768)]:
        count = 1024 if quick else count
        used = worst(machine.run(ranks, time_writers, machine, blocks, count, 1 if quick else 5))
        plain, ours, saved = (used[writer] for writer in WRITERS)
        ratios = f"{ours / plain:.2f}x", f"{saved / plain:.2f}x"
        rows.append([name, ranks, f"{count:,}", ms(plain), ms(ours), ms(saved), *ratios])
    header = ["no writer, ms", "ours, ms", "`torch.save`, ms", "ours / no writer", "`torch.save` / no writer"]
    return table(["model", "ranks", "rows", *header], rows)


def measure_memory(_: torch.device, machine: Machine, rows: int) -> dict[str, float]:
    model = Encoder(0)
    predict(machine, model, 600, "WriteOutputs")
    return {"peak": peak_bytes(partial(predict, machine, model, rows, "WriteOutputs"), torch.device("cpu"))}


def memory(machine: Machine, quick: bool) -> str:
    rows, (ranks,) = [], machine.rank_counts([2])
    for count in [2000] if quick else [50_000, 500_000]:
        peak = worst(machine.run(ranks, measure_memory, machine, count))["peak"]
        rows.append([f"{count:,}", f"{count * WIDTH * 4 / 1e6:.0f}", f"{peak / 1e6:.0f}"])
    return table(["rows", "outputs, MB", "rise in a rank's memory, MB"], rows)


class Tokens(pl.LightningModule):
    def __init__(self, lists: list[list[int]]) -> None:
        super().__init__()
        self.lists = lists

    def predict_step(self, ids: Tensor) -> list[list[int]]:
        return [self.lists[each] for each in ids.tolist()]


def time_lists(_: torch.device, machine: Machine, count: int, rounds: int) -> dict[str, float]:
    lists = torch.randint(30_000, (count, 256), generator=torch.Generator().manual_seed(0)).tolist()
    own = lists[dist.get_rank() :: dist.get_world_size()]

    def run(callbacks: list[pl.Callback]) -> list[pl.Callback]:
        trainer = pl.Trainer(strategy="distplug", callbacks=list(callbacks), **machine.trainer_args(), **QUIET)
        trainer.predict(Tokens(lists), DataLoader(range(count), 100), return_predictions=False)
        return callbacks

    run([outputs := dp.GatherOutputs()])
    assert outputs.outputs == [lists]
    contenders = {
        "with": lambda: run([dp.GatherOutputs()]),
        "without": lambda: run([]),
        "gather": lambda: dp.gather(own),
    }
    return median_times(contenders, rounds)


def python_lists(machine: Machine, quick: bool) -> str:
    (ranks,) = machine.rank_counts([2])
    used = worst(machine.run(ranks, time_lists, machine, 200 if quick else 5000, 1 if quick else 9))
    added = used["with"] - used["without"]
    row = [ranks, ms(used["with"]), ms(added), ms(used["gather"]), f"{added / used['gather']:.2f}x"]
    return table(["ranks", "predict, ms", "of which `GatherOutputs`, ms", "`gather`, ms", "ratio"], [row])


def run(devices: str = "cpu", quick: bool = False) -> str:
    machine = Machine(devices)
    return "\n\n".join(
        [
            f"A whole `trainer.predict` that writes {WIDTH} floats and a name for each sample to the local disk, "
            "beside a `BasePredictionWriter` that calls `torch.save` for each batch. Ours also waits for `fsync`.",
            times(machine, quick),
            "Memory of `WriteOutputs`, for the same rows:",
            memory(machine, quick),
            "`GatherOutputs` for 5,000 Python lists of 256 ints, beside one `gather` of them:",
            python_lists(machine, quick),
        ]
    )
