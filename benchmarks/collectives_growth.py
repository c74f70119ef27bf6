"""The memory that `gather` and `shuffle` need, and how it and their time grow with the data."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import lightning_distplug as dp
from benchmarks import peers
from benchmarks.measure import Machine, median_times, peak_bytes, table, worst
from lightning_distplug.collectives.transport import allocation


class Case(NamedTuple):
    call: Callable[[Tensor], Any]
    shape: tuple[int, ...]
    arrange: Callable[[Tensor], Tensor] = lambda tensor: tensor

    @property
    def is_shuffle(self) -> bool:
        return self.call is dp.shuffle

    def data(self, device: torch.device, scale: int) -> Tensor:
        return self.arrange(torch.rand(self.shape[0] * scale, *self.shape[1:], device=device))


CASES = {
    "shuffle 32x3x224x224": Case(dp.shuffle, (32, 3, 224, 224)),
    "shuffle 16384x256": Case(dp.shuffle, (16384, 256)),
    "gather 16384x256": Case(dp.gather, (16384, 256)),
    "gather 16384x256, dim=1": Case(partial(dp.gather, dim=1), (16384, 256)),
    "gather every other column of 16384x512": Case(dp.gather, (16384, 512), lambda tensor: tensor[:, ::2]),
}


def on_fresh_memory(work: Callable[[], Any]) -> Any:
    allocation.freed.clear()
    return work()


def measure(device: torch.device, case: Case, scales: tuple[int, ...]) -> dict[str, float]:
    data = {scale: case.data(device, scale) for scale in scales}
    unit = data[1].nbytes * (1 if case.is_shuffle else dist.get_world_size())
    calls = {scale: partial(case.call, tensor) for scale, tensor in data.items()}
    return {
        # Timed first, so that the pages of torch's code are resident before memory is read.
        **median_times({f"time {scale}": partial(on_fresh_memory, call) for scale, call in calls.items()}, 7),
        **{f"memory {scale}": peak_bytes(call, device) / (unit * scale) for scale, call in calls.items()},
        "MoCo": peak_bytes(partial(peers.moco_shuffle, data[1]), device) / unit if case.is_shuffle else 0,
    }


def growth(machine: Machine, quick: bool) -> str:
    rows = []
    for name, case in CASES.items():
        for ranks in machine.rank_counts([2] if quick else [2, 4, 8]):
            scales = (1, 10) if ranks <= 4 and not quick else (1,)
            found = worst(machine.run(ranks, measure, case, scales))
            used = [found[f"memory {scale}"] for scale in scales]
            tenfold = ["", ""]
            if 10 in scales:
                slower = found["time 10"] / found["time 1"]
                tenfold = [f"{used[1]:.2f}x", f"{slower:.1f}x"]
            peer = f"{found['MoCo']:.1f}x" if case.is_shuffle else ""
            rows.append([name, ranks, f"{used[0]:.2f}x", peer, *tenfold])
    return table(["work, per rank", "ranks", "memory", "MoCo's", "memory at 10x", "time at 10x"], rows)
