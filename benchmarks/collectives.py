"""Speed of `gather` and `shuffle`, and their section of the page."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import nn
from torchmetrics.utilities.distributed import gather_all_tensors

import lightning_distplug as dp
from benchmarks import peers
from benchmarks.collectives_growth import growth
from benchmarks.measure import Machine, median_times, ms, table, worst
from tests.monai_peer import monai_helpers
from tests.same import assert_same

Contenders = dict[str, Callable[[], Any]]


def shuffles(device: torch.device, shape: tuple[int, ...]) -> Contenders:
    batch = torch.rand(shape, device=device)
    whole, landing = peers.gather_everything(batch), torch.empty_like(batch)
    (ours, permutation), (theirs, order) = dp.shuffle(batch), peers.moco_shuffle(batch)
    for result, indices in ((ours, permutation.indices), (theirs, order)):
        assert torch.equal(result, whole[indices.chunk(dist.get_world_size())[dist.get_rank()]])
    return {
        "ours": partial(dp.shuffle, batch),
        "MoCo": partial(peers.moco_shuffle, batch),
        "bare": partial(dist.all_to_all_single, landing, batch),
    }


def tensor_gathers(device: torch.device, first: int, others: int, width: int) -> Contenders:
    evenly_divisible_all_gather = monai_helpers().evenly_divisible_all_gather
    sizes = [first] + [others] * (dist.get_world_size() - 1)
    rows, result = (
        torch.rand(sizes[dist.get_rank()], width, device=device),
        torch.zeros(sum(sizes), width, device=device),
    )
    contenders = {
        "ours": partial(dp.gather, rows),
        "MONAI": partial(evenly_divisible_all_gather, rows),
        "torchmetrics": lambda: torch.cat(gather_all_tensors(rows)),
    }
    peers.bare_gather(rows, result.split(sizes))
    assert all(torch.equal(gather(), result) for gather in contenders.values())
    return {**contenders, "bare": partial(peers.bare_gather, rows, result.split(sizes))}


def dict_gathers(device: torch.device) -> Contenders:
    data = {f"leaf {index}": torch.rand(64 - dist.get_rank(), 32, device=device) for index in range(16)}
    assert_same(dp.gather(data), peers.gather_objects(data))
    return {"ours": partial(dp.gather, data), "all_gather_object": partial(peers.gather_objects, data)}


def name_gathers(device: torch.device) -> Contenders:
    string_list_all_gather = monai_helpers().string_list_all_gather
    names = [f"images/shard_{dist.get_rank()}/scan_{index:07d}.png" for index in range(25_000)]
    assert dp.gather(names) == peers.gather_objects(names) == string_list_all_gather(names)
    return {
        "ours": partial(dp.gather, names),
        "all_gather_object": partial(peers.gather_objects, names),
        "MONAI": partial(string_list_all_gather, names),
    }


class Case(NamedTuple):
    make: Callable[[torch.device], Contenders]
    rounds: int
    large: bool = False


CASES = {
    "shuffle 32x3x224x224": Case(partial(shuffles, shape=(32, 3, 224, 224)), 21, True),
    "shuffle 32x128": Case(partial(shuffles, shape=(32, 128)), 300),
    "gather 16384x256": Case(partial(tensor_gathers, first=16384, others=16384, width=256), 21, True),
    "gather 32768x256 on rank 0, 2048x256 elsewhere": Case(
        partial(tensor_gathers, first=32768, others=2048, width=256), 21, True
    ),
    "gather about 10x10, uneven": Case(partial(tensor_gathers, first=11, others=9, width=10), 300),
    "dict of 16 tensors of about 64x32": Case(dict_gathers, 150),
    "25,000 file names": Case(name_gathers, 31),
}


def time_cases(device: torch.device, quick: bool) -> dict[str, dict[str, float]]:
    divisor = 20 if quick else 3 if dist.get_world_size() > 4 else 1
    return {name: median_times(case.make(device), max(1, case.rounds // divisor)) for name, case in CASES.items()}


def speed(machine: Machine, quick: bool, plot: Path | None) -> str:
    rows, limits, ratios = [], [], {}
    for ranks in machine.rank_counts([2] if quick else [2, 4, 8]):
        results = machine.run(ranks, time_cases, quick)
        for name, case in CASES.items():
            times = worst([each[name] for each in results])
            ours, bare = times.pop("ours"), times.pop("bare", None)
            peer = min(times, key=times.__getitem__)
            ratio = ratios[name, ranks] = times[peer] / ours
            rows.append([name, ranks, ms(ours), f"{peer} {ms(times[peer])}", f"{ratio:.{2 if ratio < 2 else 1}f}x"])
            if case.large:
                limits.append([name, ranks, ms(ours), ms(bare), f"{ours / bare:.2f}x"])
    if plot is not None:
        draw(ratios, plot)
    order = list(CASES)
    return "\n\n".join(
        [
            table(
                ["work, per rank", "ranks", "ours, ms", "fastest peer, ms", "speed-up"],
                sorted(rows, key=lambda row: order.index(row[0])),
            ),
            "Against the bare exchange into a buffer that already exists, with sizes known and nothing checked. The "
            "bare shuffle sends each rank one block and permutes nothing; on the CPU, ours sends each wide row by "
            "itself.",
            table(
                ["work, per rank", "ranks", "ours, ms", "bare, ms", "ratio"],
                sorted(limits, key=lambda row: order.index(row[0])),
            ),
        ]
    )


def draw(ratios: dict[tuple[str, int], float], path: Path) -> None:
    figure = Figure(figsize=(8.5, 4.2), layout="constrained")
    axes, counts = figure.subplots(), sorted({ranks for _, ranks in ratios})
    for place, ranks in enumerate(counts):
        heights = [index + place / (len(counts) + 1) for index in range(len(CASES))]
        bars = axes.barh(
            heights, [ratios[name, ranks] for name in CASES], 1 / (len(counts) + 1), label=f"{ranks} ranks"
        )
        axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
    axes.set_yticks([index + 0.25 for index in range(len(CASES))], [name.replace(", 2", ",\n2") for name in CASES])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set(xlabel="times faster than the fastest peer, on one machine")
    axes.margins(x=0.08)
    axes.legend()
    figure.savefig(path, dpi=110)


def time_training_step(device: torch.device, rounds: int) -> dict[str, float]:
    def encoder() -> nn.Module:
        layers = [nn.Conv2d(3, 32, 8, 8), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.BatchNorm2d(64)]
        return nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 128)).to(device)

    query, key = nn.parallel.DistributedDataParallel(encoder()), encoder().requires_grad_(False)
    optimizer = torch.optim.SGD(query.parameters(), 0.01)
    views, queue = torch.rand(2, 32, 3, 224, 224, device=device), torch.rand(4096, 128, device=device)

    def step(shuffle: Callable[..., Any], unshuffle: Callable[..., Any], gather: Callable[..., Any]) -> None:
        q = nn.functional.normalize(query(views[0]))
        for key_weight, query_weight in zip(key.parameters(), query.parameters(), strict=True):
            key_weight.lerp_(query_weight.detach(), 0.001)
        shuffled, handle = shuffle(views[1])
        k = unshuffle(nn.functional.normalize(key(shuffled)), handle)
        logits = torch.cat([(q * k).sum(1, keepdim=True), q @ queue.T], 1) / 0.07
        optimizer.zero_grad()
        (-logits.log_softmax(1)[:, 0].mean()).backward()
        optimizer.step()
        keys = gather(k)
        queue[: len(keys)] = keys

    steps = {
        "ours": partial(step, dp.shuffle, dp.unshuffle, dp.gather),
        "MoCo": partial(step, peers.moco_shuffle, peers.moco_unshuffle, peers.gather_everything),
        "none": partial(step, lambda batch: (batch, None), lambda keys, _: keys, dp.gather),
    }
    return median_times(steps, rounds)


def training_step(machine: Machine, quick: bool) -> str:
    rows = []
    for ranks in machine.rank_counts([2] if quick else [2, 4]):
        times = worst(machine.run(ranks, time_training_step, 1 if quick else 15))
        rows.append(
            [ranks, *map(ms, map(times.get, ("none", "ours", "MoCo"))), f"{times['MoCo'] / times['ours']:.1f}x"]
        )
    return table(["ranks", "no shuffle, ms", "our shuffle, ms", "MoCo's shuffle, ms", "speed-up"], rows)


def run(devices: str = "cpu", quick: bool = False, plot: Path | None = None) -> str:
    machine = Machine(devices)
    return "\n\n".join(
        [
            "All results are checked equal first, and our own checks stay on. Tensors are float32. Each result is "
            "freed before the next call, as in a training loop, so ours can reuse its memory.",
            speed(machine, quick, plot),
            "### Memory, and ten times the size",
            "The rise in the worst rank's peak memory, result included, as a multiple of the local batch for a shuffle "
            "and of the result for a gather. No memory is reused here. Ten times the size has ten times the first "
            "dimension.",
            growth(machine, quick),
            "### A whole MoCo step",
            "32 images of 3x224x224 a rank, two-layer encoders and a queue of 4096. Larger ones shrink the ratio.",
            training_step(machine, quick),
        ]
    )
