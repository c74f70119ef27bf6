"""Launch ranks, time contenders in turn, and read peak memory."""

import ctypes
import gc
import itertools
import operator
import random
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import lightning_distplug as dp
from lightning_distplug.collectives.transport import allocation
from tests.hardware import Cuda, Hardware, Simulated
from tests.simgpu.build import build


class Machine:
    """What a device string offers: "cpu" runs any rank count on gloo, "cuda:0-3" up to four ranks on NCCL.

    A single card gets two ranks, or nothing would travel. "sim" is the tests' device, for a rehearsal without a GPU.
    """

    def __init__(self, devices: str) -> None:
        self.shares_a_card = False
        if devices == "sim":
            if problem := build():
                raise RuntimeError(f"There is no simulated device: {problem}")
            self.hardware, self._most = Simulated(), 2
            return
        spec = dp.parse_devices(devices)
        if spec.accelerator not in ("cpu", "cuda"):
            raise ValueError(f'Cannot benchmark on {devices!r}. Give "cpu", or GPUs such as "cuda:0-3".')
        spec.trainer_args()
        self.hardware, self._most = Hardware(), spec.devices if spec.devices != 1 else 8
        if spec.accelerator == "cuda":
            every = range(torch.cuda.device_count() if spec.devices in (-1, "auto") else 0)
            cards = spec.devices if isinstance(spec.devices, list) else list(every or range(spec.devices))
            self.hardware, self._most, self.shares_a_card = Cuda(cards), max(2, len(cards)), len(cards) == 1

    @property
    def accelerator(self) -> Any:
        return self.hardware.accelerator()

    def rank_counts(self, wanted: Iterable[int]) -> list[int]:
        return [count for count in wanted if count <= self._most] or [self._most]

    def trainer_args(self) -> dict[str, Any]:
        return {"accelerator": self.accelerator, "devices": dist.get_world_size()}

    def run(self, ranks: int, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Return each rank's `function(device, *args)`."""
        return self.hardware.run(ranks, lambda: function(self.hardware.device, *args), deadline=3600)


def median_times(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    return {name: statistics.median(each) for name, each in times_by_round(contenders, rounds).items()}


def beside_stock(times: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Return stock's median time, and each other's median ratio to stock in the same round, which cancels drift."""
    stock = times["stock"]
    ratios = {name: statistics.median(map(operator.truediv, each, stock)) for name, each in times.items()}
    return {**ratios, "stock": statistics.median(stock)}


def times_by_round(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Return this rank's seconds for each. They take turns, in an order that changes; one round warms up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(contenders), len(contenders)):
            dist.barrier()
            start = now()
            result = contenders[name]()
            times[name].append(now() - start)
            del result
    return {name: each[1:] for name, each in times.items()}


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def worst(by_rank: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: max(each[name] for each in by_rank) for name in by_rank[0]}


def peak_bytes(function: Callable[[], Any], device: torch.device) -> int:
    """Return how far memory rises while `function` runs, its result included. On the CPU it needs Linux and glibc."""
    gc.collect()
    allocation.freed.clear()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_peak()
    function()
    return _resident_peak() - before


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A first cell that repeats the one above is left blank."""
    lines = [header, ["---"] * len(header)]
    for label, group in itertools.groupby(rows, operator.itemgetter(0)):
        lines += [["" if place else label, *row[1:]] for place, row in enumerate(group)]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in lines)


def ms(seconds: float) -> str:
    return f"{seconds * 1000:.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f}"
