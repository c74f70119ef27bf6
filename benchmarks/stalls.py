"""What the stall report costs a healthy job, and how long a report on many ranks takes."""

import os
import resource
import statistics
import threading
import time
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import lightning_distplug as dp
from benchmarks.measure import Machine, median_times, ms, now, table, worst
from lightning_distplug.compat.run_progress import BatchCount
from lightning_distplug.stalls.inquiry import Answer, StoreClient
from lightning_distplug.stalls.places import FETCHING, WAITING, Place
from lightning_distplug.stalls.progress import Progress
from lightning_distplug.stalls.report import job_report
from tests.ranks import QUIET, run_ranks

SETTINGS = {"on": 120, "off": None, "off again": None}


class Tiny(pl.LightningModule):
    """As short a step as there is, so that any cost shows at its largest."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)
        self.ends: list[float] = []

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.layer(batch).square().mean()

    def on_train_batch_end(self, *_: Any) -> None:
        self.ends.append(now())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


def time_fits(device: torch.device, machine: Machine, rounds: int) -> dict[str, float]:
    steps: dict[str, list[float]] = {name: [] for name in SETTINGS}

    def fit(name: str, length: int) -> None:
        model, strategy = Tiny(), dp.DistPlugStrategy(stall_after=SETTINGS[name])
        loader = DataLoader(torch.ones(length * dist.get_world_size(), 8))
        pl.Trainer(strategy=strategy, max_epochs=1, **machine.trainer_args(), **QUIET).fit(model, loader)
        steps[name] += torch.tensor(model.ends, dtype=torch.float64).diff().tolist()

    median_times({name: lambda name=name: fit(name, 100) for name in SETTINGS}, rounds)
    runs = median_times({f"run {name}": lambda name=name: fit(name, 1) for name in SETTINGS}, rounds)
    return {**runs, **{f"step {name}": statistics.median(each) for name, each in steps.items()}, **time_parts()}


def time_parts() -> dict[str, float]:
    """Time the added work by itself, since it is smaller than the noise between two fits."""

    def each_call(function: Any, calls: int) -> float:
        start = time.thread_time()
        for _ in range(calls):
            function()
        return (time.thread_time() - start) / calls

    count, times = BatchCount(), {}

    class Looks(Tiny):
        def on_train_batch_end(self, *_: Any) -> None:
            times["look"] = each_call(Progress(self.trainer, count).has_moved, 200)

    pl.Trainer(accelerator="cpu", devices=1, max_steps=1, **QUIET).fit(Looks(), DataLoader(torch.ones(1, 8)))
    counted = count._counted(bool)
    return {**times, "count": each_call(lambda: counted(None), 100_000)}


def report_on_simulated_ranks(ranks: int) -> tuple[str, float]:
    """Each rank is a thread with a connection of its own to one real store. Rank 2 is slow, and rank 5 is frozen."""
    os.environ["RES_OPTIONS"] = "attempts:0"  # or torch asks the name server about each connection
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    store, stop = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), threading.Event()
    when = "epoch 3, training step 412"
    waiting = Place(WAITING, "model.py:40 in training_step", when, "the backward pass")
    exchanges = [StoreClient(store, rank, ranks, stop) for rank in range(ranks)]
    listening = dist.PrefixStore(exchanges[0]._prefix, store)
    for count, rank in enumerate(sorted(set(range(ranks)) - {5}), 1):
        place = Place(FETCHING, "data.py:88 in read_from_slow_disk", when) if rank == 2 else waiting
        threading.Thread(target=exchanges[rank].listen, args=[lambda place=place: (place, 120.0)], daemon=True).start()
        while listening.add("listeners", 0) < count:
            time.sleep(0.001)
    start = time.perf_counter()
    report = job_report(120, {**exchanges[0].ask(""), 0: Answer(place=waiting)})
    seconds = time.perf_counter() - start
    stop.set()
    exchanges[0].leave()
    return report, seconds


def run(devices: str = "cpu", quick: bool = False) -> str:
    machine = Machine(devices)
    ranks = machine.rank_counts([2])[0]
    times = worst(machine.run(ranks, time_fits, machine, 1 if quick else 25))
    rows = [
        [what, ms(times[f"{key} off"]), ms(times[f"{key} on"])]
        + [f"{times[f'{key} {name}'] / times[f'{key} off']:.3f}" for name in ("on", "off again")]
        for key, what in {"step": "a training step", "run": "a whole fit of one step"}.items()
    ]
    share = times["count"] / times["step off"] + times["look"]  # it looks once a second
    simulated = 16 if quick else 1024
    ((report, seconds),) = run_ranks(1, report_on_simulated_ranks, simulated, backend=None)
    return "\n\n".join(
        [
            table([f"{ranks} ranks, one linear layer", "off, ms", "on, ms", "on / off", "off / off (the noise)"], rows),
            f"Timed by itself, counting a batch takes {times['count'] * 1e6:.2f} microseconds, and a look at the "
            f"stack, at most once a second, {times['look'] * 1e6:.0f}. Together they are {share:.3%} of that step.",
            f"A report on {simulated} simulated ranks (threads, each with its own connection to one store) takes "
            f"{seconds:.1f} s and has {len(report.splitlines())} lines. It waits 3 s for the frozen rank.",
        ]
    )
