"""A sharded transformer's steps and memory, beside Lightning's `ModelParallelStrategy`."""

import ctypes
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_distplug as dp
from benchmarks.measure import Machine, beside_stock, ms, now, peak_bytes, table, worst
from tests.ranks import QUIET

BATCH, TOKENS, WORDS, WIDTH, BLOCKS = 8, 64, 2048, 256, 4
STEPS, ROUNDS = 8, 11
DEEP_BLOCKS = 16  # with one text in a batch, so that the weights outweigh the activations
_M_MMAP_THRESHOLD = -3
CONTENDERS = "ours", "`exact_train`", '`"distplug_fsdp"`', "stock again"


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(WIDTH, 4, batch_first=True), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Plain(pl.LightningModule):
    """It notes the time at each step, and at the end of a validation."""

    def __init__(self, depth: int = BLOCKS) -> None:
        super().__init__()
        torch.manual_seed(0)
        blocks = [Block() for _ in range(depth)]
        self.net = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))
        self.times: list[float] = []

    def loss(self, batch: Tensor) -> Tensor:
        loss = F.cross_entropy(self.net(batch).flatten(0, 1), batch.flatten())
        self.log("loss", loss, sync_dist=not self.training)
        return loss

    def training_step(self, batch: Tensor) -> Tensor:
        self.times.append(now())
        return self.loss(batch)

    def validation_step(self, batch: Tensor) -> None:
        self.loss(batch)

    def on_validation_model_eval(self) -> None:
        self.times.append(now())
        super().on_validation_model_eval()

    def on_validation_end(self) -> None:
        self.times.append(now())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3, foreach=False)  # stock cannot mix meshes in one call


class Sharded(Plain):
    def configure_model(self) -> None:
        mesh, blocks = self.device_mesh, self.net[1:-1]
        for block in blocks if mesh.size(1) > 1 else ():
            parallelize_module(block, mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        for part in (*blocks, self.net) if mesh.size(0) > 1 else ():
            fully_shard(part, mesh=mesh["data_parallel"])


def fit(machine: Machine, shape: tuple[int, int], name: str, steps: int) -> list[float]:
    """An epoch and a validation on data that divides, which stock needs."""
    is_exact, is_automatic = name == "`exact_train`", "fsdp" in name
    strategy: Any = dp.DistPlugModelParallelStrategy(*shape, exact_train=is_exact)
    strategy = ModelParallelStrategy(*shape) if "stock" in name else "distplug_fsdp" if is_automatic else strategy
    data = torch.randint(WORDS, (steps * BATCH * shape[0], TOKENS), generator=torch.Generator().manual_seed(0))
    trainer = pl.Trainer(strategy=strategy, max_epochs=1, num_sanity_val_steps=0, **machine.trainer_args(), **QUIET)
    model = Plain() if is_automatic else Sharded()
    trainer.fit(model, DataLoader(data, BATCH * (shape[0] if is_exact else 1)), DataLoader(data, BATCH))
    return model.times


def contenders(machine: Machine, shape: tuple[int, int], steps: int) -> dict[str, Callable[[], list[float]]]:
    names = [name for name in ("stock", *CONTENDERS) if shape[1] == 1 or "fsdp" not in name]
    return {name: partial(fit, machine, shape, name, steps) for name in names}


def times(device: torch.device, machine: Machine, shape: tuple[int, int], steps: int, rounds: int) -> dict[Any, float]:
    runs, order = contenders(machine, shape, steps), random.Random(0)
    found: dict[str, dict[str, list[float]]] = {what: {name: [] for name in runs} for what in ("step", "validation")}
    for _ in range(rounds):
        for name in order.sample(list(runs), len(runs)):
            dist.barrier()
            _, *starts, begin, end = runs[name]()
            found["step"][name].append((starts[-1] - starts[0]) / (len(starts) - 1))
            found["validation"][name].append(end - begin)
    return {(what, name): value for what, each in found.items() for name, value in beside_stock(each).items()}


def steady_peak(run_once: Callable[[], Any], device: torch.device) -> int:
    """Each contender has processes of its own, and a first fit warms them up.

    By default glibc keeps freed tensors' pages or not, by chance, which moves a peak by a tenth. Here it returns them.
    """
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 10)
    run_once()
    return peak_bytes(run_once, device)


def peak(device: torch.device, machine: Machine, shape: tuple[int, int], name: str) -> dict[str, float]:
    return {name: steady_peak(contenders(machine, shape, 3)[name], device)}


def deep_peak(device: torch.device, machine: Machine, strategy: str, precision: Any, depth: int) -> dict[str, float]:
    def fit_deep() -> None:
        data = torch.randint(WORDS, (2 * dist.get_world_size(), TOKENS), generator=torch.Generator().manual_seed(0))
        options = {"strategy": strategy, "precision": precision, **machine.trainer_args(), **QUIET}
        pl.Trainer(max_epochs=1, limit_val_batches=0, **options).fit(Plain(depth), DataLoader(data))

    return {"peak": steady_peak(fit_deep, device)}


def beside_ddp(machine: Machine, ranks: int, depth: int) -> str:
    rows = []
    for precision in ("32-true", "bf16-mixed"):
        whole, sharded = (
            worst(machine.run(ranks, deep_peak, machine, strategy, precision, depth))["peak"]
            for strategy in ("distplug", "distplug_fsdp")
        )
        rows.append([precision, f"{whole / 1e6:.0f} MB", f"{sharded / 1e6:.0f} MB", f"{sharded / whole:.2f}x"])
    return table(["precision", '`"distplug"`', '`"distplug_fsdp"`', "ratio"], rows)


def rows_for(machine: Machine, shape: tuple[int, int], quick: bool) -> list[list[str]]:
    ranks, mesh = shape[0] * shape[1], f"{shape[0]}x{shape[1]}"
    found: Any = worst(machine.run(ranks, times, machine, shape, 3 if quick else STEPS, 1 if quick else ROUNDS))
    peaks: dict[str, float] = {}
    for name in contenders(machine, shape, 3):
        peaks |= worst(machine.run(ranks, peak, machine, shape, name))
    found |= {("peak memory", name): size / peaks["stock"] for name, size in peaks.items()}
    stocks = {what: f"{ms(found[what, 'stock'])} ms" for what in ("step", "validation")}
    stocks["peak memory"] = f"{peaks['stock'] / 1e6:.0f} MB"
    return [
        [mesh, what, stock, *(f"{found[what, name]:.3f}x" if name in peaks else "" for name in CONTENDERS)]
        for what, stock in stocks.items()
    ]


def run(devices: str, quick: bool) -> str:
    machine = Machine(devices)
    (ranks,) = machine.rank_counts([2])
    rows = [row for shape in dict.fromkeys([(ranks, 1), (1, ranks)]) for row in rows_for(machine, shape, quick)]
    depth = 2 if quick else DEEP_BLOCKS
    return f"""A transformer of {BLOCKS} blocks and width {WIDTH}, with {BATCH} texts of {TOKENS} tokens in
each rank's batch, beside Lightning's `ModelParallelStrategy`. A mesh is data by tensor parallelism. The module
shards itself, except under `"distplug_fsdp"`. A validation has {STEPS} steps, and the peak is that of a whole fit.
The target is 1.05x.

{table(["mesh", "", "stock", *CONTENDERS], rows)}

What sharding saves: a rank's peak memory in a fit with AdamW on {ranks} ranks, for {depth} such blocks and one text
in each rank's batch.

{beside_ddp(machine, ranks, depth)}"""
