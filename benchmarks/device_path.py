"""What the collectives ask of a device and of the host, counted and timed without a GPU."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torchmetrics.utilities.distributed import gather_all_tensors

import lightning_distplug as dp
from benchmarks import peers
from benchmarks.measure import ms, table
from benchmarks.scaling import size
from tests.hardware import Simulated
from tests.ranks import run_ranks
from tests.simgpu.build import build

RANKS = 4
Contenders = dict[str, Callable[[], Any]]


def cases(device: torch.device) -> dict[str, Contenders]:
    rank = dist.get_rank()
    even, uneven = torch.rand(256, 128).to(device), torch.rand(256 - 32 * rank, 128).to(device)
    leaves = {f"leaf {index}": torch.rand(64 - rank, 32).to(device) for index in range(16)}
    images, tracked = torch.rand(32, 3, 64, 64).to(device), even.clone().requires_grad_()
    names = [f"images/shard_{rank}/scan_{index:07d}.png" for index in range(25_000)]

    def shuffle_and_back(shuffle: Callable[..., Any], unshuffle: Callable[..., Any]) -> torch.Tensor:
        shuffled, handle = shuffle(images)
        return unshuffle(shuffled[:, 0, :2].flatten(1).contiguous(), handle)

    def gradient(gather: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return torch.autograd.grad(gather(tracked).square().sum(), tracked)[0]

    return {
        "gather 256x128": {
            "ours": partial(dp.gather, even),
            "torchmetrics": lambda: torch.cat(gather_all_tensors(even)),
            "all_gather, sizes unchecked": partial(peers.gather_everything, even),
        },
        "gather up to 256x128, uneven": {
            "ours": partial(dp.gather, uneven),
            "torchmetrics": lambda: torch.cat(gather_all_tensors(uneven)),
        },
        "gather 256x128, and its backward pass": {
            "ours": partial(gradient, partial(dp.gather, sync_grads=True)),
            "all_gather, then all_reduce": partial(gradient, peers.GatherLayer.apply),
        },
        "dict of 16 tensors of about 64x32": {
            "ours": partial(dp.gather, leaves),
            "torchmetrics": lambda: {key: torch.cat(gather_all_tensors(leaf)) for key, leaf in leaves.items()},
        },
        "25,000 file names": {
            "ours": partial(dp.gather, names),
            "all_gather_object": partial(peers.gather_objects, names),
        },
        "shuffle 32x3x64x64, unshuffle 32x128": {
            "ours": partial(shuffle_and_back, dp.shuffle, dp.unshuffle),
            "MoCo": partial(shuffle_and_back, peers.moco_shuffle, peers.moco_unshuffle),
        },
    }


def on_cpu(data: Any) -> Any:
    return {key: each.cpu() for key, each in data.items()} if isinstance(data, dict) else data.cpu()


def count_costs(hardware: Simulated) -> list[list[Any]]:
    rows = []
    for work, contenders in cases(hardware.device).items():
        expected = contenders["ours"]()
        for name, call in contenders.items():
            with hardware.costs() as costs:
                result = call()
            if isinstance(expected, list):
                assert result == expected
            else:
                torch.testing.assert_close(*map(on_cpu, (result, expected)))
            calls = ", ".join(f"{n} {op}" for op, n in Counter(call.op for call in costs.calls).items()) or "none"
            handed_over = sum(call.bytes_in for call in costs.calls)
            rows.append([work, name, calls, size(handed_over), costs.host_syncs, size(costs.allocated_bytes)])
    return rows


def device_costs() -> str:
    if problem := build():
        return f"Not counted, for lack of the simulated device: {problem}"
    hardware = Simulated()
    header = [
        "work, per rank",
        "method",
        "calls on the backend",
        "handed to it",
        "host syncs",
        "allocated on the device",
    ]
    return table(header, hardware.run(RANKS, count_costs, hardware, deadline=600)[0])


def time_on_fake_backend(rank_counts: list[int], rounds: int) -> list[list[Any]]:
    from torch.testing._internal.distributed.fake_pg import FakeStore  # registers the backend

    def seconds(call: Callable[[], Any]) -> float:
        start = time.process_time()
        call()
        return time.process_time() - start

    tiny, batch, rows = torch.rand(10, 10), torch.rand(32, 128), []
    for ranks in rank_counts:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        assert len(dp.gather(tiny)) == 10 * ranks
        calls = [partial(dp.gather, tiny), lambda: dp.unshuffle(*dp.shuffle(batch))]
        times = [[seconds(call) for call in calls] for _ in range(rounds)]
        rows.append([ranks, *(ms(statistics.median(each)) for each in zip(*times, strict=True))])
        dist.destroy_process_group()
    return rows


def host_time(quick: bool) -> str:
    (rows,) = run_ranks(1, time_on_fake_backend, [64, 1024], 3 if quick else 101, backend=None)
    return table(["ranks", "gather 10x10, ms", "shuffle and unshuffle 32x128, ms"], rows)


def run(devices: str = "cpu", quick: bool = False) -> str:
    return "\n\n".join(
        [
            f"Counted on rank 0 of {RANKS}, on the tests' simulated device, whose backend has NCCL's rules. It is no "
            "GPU, and says nothing about time. Our headers go over the host plane, and are not among the calls. "
            "Allocations are a running total, the result included.",
            device_costs(),
            "### Host time at scale",
            "CPU time of one rank with CPU tensors on torch's fake backend, which sends nothing. The gather and the "
            "shuffle take turns.",
            host_time(quick),
        ]
    )
