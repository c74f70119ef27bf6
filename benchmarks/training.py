"""The cost of uneven and exact training, beside stock DDP and torch's `Join`."""

import itertools
import random
import statistics
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import lightning_distplug as dp
from benchmarks.measure import Machine, beside_stock, ms, now, table, worst
from tests.ranks import QUIET

BATCH = 24  # on each rank
SIDES = {"small": 8, "medium": 32}  # of the images
STEPS = {"small": 30, "medium": 9}  # in a timed epoch
ROUNDS = {"small": 60, "medium": 25}
OWN_DATA = {"use_distributed_sampler": False}


def make_net() -> nn.Module:
    torch.manual_seed(0)
    blocks = [layer for width in (3, 32, 32) for layer in (nn.Conv2d(width, 32, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 1))


def loss_of(net: nn.Module, images: Tensor) -> Tensor:
    return (net(images)[:, 0] - images[:, 0, 0, 0]).square().mean()


def make_optimizer(net: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(net.parameters(), 0.05, momentum=0.9)


def images(count: int, side: int, seed: int = 0) -> Tensor:
    return torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(seed))


class Timed(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = make_net()
        self.starts: list[float] = []

    def training_step(self, batch: Tensor) -> Tensor:
        self.starts.append(now())
        loss = loss_of(self.net, batch)
        self.log("loss", loss)
        return loss

    def on_train_end(self) -> None:
        self.starts.append(now())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return make_optimizer(self.net)


class Hooked(Timed):
    """This hook might stop the run, which costs a second message."""

    def on_train_batch_end(self, *_: Any) -> None:
        pass


class HookedAtStart(Hooked):
    """This hook can end the epoch, which costs a third message."""

    def on_train_batch_start(self, *_: Any) -> None:
        pass


class Syncing(Hooked):
    """Stock makes a collective for each such value, and ours ride in the round."""

    def training_step(self, batch: Tensor) -> Tensor:
        loss = super().training_step(batch)
        self.log("mean_loss", loss, sync_dist=True)
        return loss


class PartlyFrozen(Timed):
    """Its optimizer holds a frozen parameter, which some rank might unfreeze. The round must say whether one has."""

    def __init__(self) -> None:
        super().__init__()
        self.net[0].bias.requires_grad_(False)


MODULES = {
    "plain": Timed,
    "a frozen parameter": PartlyFrozen,
    "an end hook": Hooked,
    "both hooks": HookedAtStart,
    "an end hook and `sync_dist`": Syncing,
}


def fit(
    machine: Machine, strategy: Any, loader: DataLoader, epochs: int = 1, module: str = "plain", **options: Any
) -> Timed:
    model = MODULES[module]()
    pl.Trainer(strategy=strategy, max_epochs=epochs, **machine.trainer_args(), **QUIET, **options).fit(model, loader)
    return model


def step_times(device: torch.device, machine: Machine, model: str, module: str, rounds: int) -> dict[str, float]:
    """Compare the mean time from one step's start to the next. The contenders take turns, a short epoch each."""
    ranks = dist.get_world_size()
    data = images(STEPS[model] * BATCH * ranks, SIDES[model])
    fit_with = partial(fit, machine, module=module)
    contenders = {
        "stock": lambda: fit_with("ddp", DataLoader(data, BATCH, shuffle=True)),
        "stock again": lambda: fit_with("ddp", DataLoader(data, BATCH, shuffle=True)),
        "uneven": lambda: fit_with("distplug", DataLoader(data, BATCH, shuffle=True)),
        "exact": lambda: fit_with(dp.DistPlugStrategy(exact_train=True), DataLoader(data, BATCH * ranks, shuffle=True)),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            starts = contenders[name]().starts[2:-1]
            times[name].append((starts[-1] - starts[0]) / (len(starts) - 1))
    return beside_stock(times)


def even_cost(machine: Machine, quick: bool) -> str:
    rows, cases = [], [*(("small", module) for module in MODULES), ("medium", "plain"), ("medium", "both hooks")]
    for ranks, (model, module) in itertools.product(machine.rank_counts([2]), cases):
        found = worst(machine.run(ranks, step_times, machine, model, module, 1 if quick else ROUNDS[model]))
        ratios = [f"{found[name]:.3f}x" for name in ("uneven", "exact", "stock again")]
        net = f"{model}, {SIDES[model]}x{SIDES[model]} images"
        rows.append([net, module, ranks, ms(found["stock"]), *ratios])
    columns = ["stock, ms", "ours", "`exact_train`", "stock again (the noise)"]
    return table(["convolutional net", "module", "ranks", *columns], rows)


def own_share(rank: int, steps: list[int]) -> DataLoader:
    return DataLoader(images(steps[rank] * BATCH, SIDES["medium"], seed=rank), BATCH)


def with_join(device: torch.device, loader: DataLoader, epochs: int) -> tuple[nn.Module, float]:
    net = make_net().to(device)
    ddp, optimizer, start = DistributedDataParallel(net), make_optimizer(net), now()
    for _ in range(epochs):
        with Join([ddp], divide_by_initial_world_size=False):
            for batch in loader:
                optimizer.zero_grad()
                loss_of(ddp, batch.to(device)).backward()
                optimizer.step()
    return net, now() - start


def with_ours(machine: Machine, loader: DataLoader, epochs: int) -> tuple[nn.Module, float]:
    model = fit(machine, "distplug", loader, epochs, **OWN_DATA)
    return model.net, model.starts[-1] - model.starts[0]


def in_one_process(device: torch.device, steps: list[int], epochs: int) -> nn.Module:
    net = make_net().to(device)
    optimizer, shares = make_optimizer(net), [list(own_share(rank, steps)) for rank in range(len(steps))]
    for step in [*range(max(steps))] * epochs:
        optimizer.zero_grad()
        loss_of(net, torch.cat([share[step] for share in shares if step < len(share)]).to(device)).backward()
        optimizer.step()
    return net


def flat(net: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(net.parameters()).detach().cpu()


def uneven_runs(device: torch.device, machine: Machine, steps: list[int], rounds: int) -> dict[str, float]:
    epochs, loader = 2, own_share(dist.get_rank(), steps)
    contenders = {"ours": lambda: with_ours(machine, loader, epochs), "Join": lambda: with_join(device, loader, epochs)}
    oracle = flat(in_one_process(device, steps, epochs))
    runs = [{name: each() for name, each in contenders.items()} for _ in range(rounds)]
    results = {}
    for name in contenders:
        results[f"{name} time"] = statistics.median(run[name][1] for run in runs) / epochs
        results[f"{name} error"] = (flat(runs[0][name][0]) - oracle).abs().max().item()
    return results


def uneven_cost(machine: Machine, quick: bool) -> str:
    rows = []
    for steps in [[2, 4]] if quick else [[12, 12], [8, 12], [3, 12]]:
        found = worst(machine.run(2, uneven_runs, machine, steps, 1 if quick else 5))
        ours, join = found["ours time"], found["Join time"]
        errors = [f"{found[f'{name} error']:.0e}" for name in ("ours", "Join")]
        rows.append([" and ".join(map(str, steps)), ms(ours), ms(join), f"{ours / join:.2f}x", *errors])
    return table(["batches on the two ranks", "ours, ms", "Join, ms", "ratio", "ours: error", "Join: error"], rows)


def run(devices: str, quick: bool) -> str:
    machine = Machine(devices)
    return f"""One training step on even data, with {BATCH} samples on each rank and one logged value. What we add is
[fixed](training.md#what-a-step-costs). The hooks are the module's `on_train_batch_start` and `on_train_batch_end`.
A ratio is the median over short epochs' mean steps, each beside one of stock's.

{even_cost(machine, quick)}

An epoch of the medium net on uneven data. Ours runs in Lightning's Trainer, and `Join` in a bare torch loop, since
Lightning cannot use it. The error is the largest difference from one process's weights after two epochs of SGD with
momentum. A rank that has joined takes no optimizer steps, so its momentum falls behind.

{uneven_cost(machine, quick)}"""
