"""Error and cost of exact evaluation, beside stock DDP."""

from functools import partial

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torchmetrics as tm
from lightning.pytorch.strategies import SingleDeviceStrategy
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import lightning_distplug as dp
from benchmarks.measure import (
    Machine,
    beside_stock,
    median_times,
    ms,
    peak_bytes,
    table,
    times_by_round,
    worst,
)
from tests.ranks import QUIET

STRATEGIES = ("distplug", "ddp")


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 10))
        self.accuracy, self.auroc = tm.Accuracy("multiclass", num_classes=10), tm.AUROC("binary")

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        logits = self.net(batch[0])
        self.accuracy.update(logits, batch[1])
        self.auroc.update(logits.softmax(1)[:, ::2].sum(1), (batch[1] % 2 == 0).long())
        self.log("loss", nn.functional.cross_entropy(logits, batch[1]), sync_dist=True)
        self.log_dict({"accuracy": self.accuracy, "auroc": self.auroc})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


def digits(count: int, batch_size: int) -> DataLoader:
    data = load_digits()
    rows = torch.arange(count) % len(data.target)
    return DataLoader(TensorDataset(torch.tensor(data.data).float()[rows], torch.tensor(data.target)[rows]), batch_size)


def scores(device: torch.device, machine: Machine, strategy: str | None) -> dict[str, float]:
    trainer = pl.Trainer(strategy=strategy or SingleDeviceStrategy(device), **machine.trainer_args(), **QUIET)
    return trainer.validate(Classifier(), digits(101, 8), verbose=False)[0]


def errors(machine: Machine, quick: bool) -> str:
    (oracle,) = machine.run(1, scores, machine, None)
    rows = []
    for ranks in machine.rank_counts([2] if quick else [2, 3, 4, 8]):
        results = [machine.run(ranks, scores, machine, strategy) for strategy in STRATEGIES]
        gaps = [max(abs(each[name] - oracle[name]) for each in result) for result in results for name in oracle]
        rows.append([ranks, *(f"{gap:.0e}" if gap else "0" for gap in gaps)])
    return table(["ranks", *(f"{who}: {name}" for who in ("ours", "stock") for name in oracle)], rows)


class Contrastive(Classifier):
    def validation_step(self, batch: list[Tensor]) -> None:
        own = self.net(batch[0])
        logits = own @ self.all_gather(own).flatten(0, 1).T
        labels = torch.arange(len(own), device=self.device) + self.global_rank * len(own)
        self.log("loss", nn.functional.cross_entropy(logits, labels), sync_dist=True)


WORK = {
    "a classifier": (Classifier, "auto", 65),
    "the same, on data that divides": (Classifier, "auto", 64),
    'the same, uneven, with `"whole"`': (Classifier, "whole", 65),
    "a contrastive loss, with a gather in each step": (Contrastive, "auto", 65),
}


def time_validation(device: torch.device, machine: Machine, work: str, rounds: int) -> dict[str, float]:
    module, layout, in_last_step = WORK[work]
    held_out = digits(6400 * dist.get_world_size() + in_last_step, 64)
    strategies = {"ours": dp.DistPlugStrategy(eval_batches=layout), "stock": "ddp", "stock again": "ddp"}
    trainers = {name: pl.Trainer(strategy=each, **machine.trainer_args(), **QUIET) for name, each in strategies.items()}
    runs = {name: partial(each.validate, module(), held_out, verbose=False) for name, each in trainers.items()}
    return beside_stock(times_by_round(runs, rounds))


def cost(machine: Machine, quick: bool) -> str:
    rows = []
    for work in WORK:
        for ranks in machine.rank_counts([2] if quick else [2, 4]):
            rounds = 1 if quick else 60 if ranks <= 2 else 12
            found = worst(machine.run(ranks, time_validation, machine, work, rounds))
            ratios = [f"{found[name]:.3f}x" for name in ("ours", "stock again")]
            rows.append([work, ranks, ms(found["stock"]), *ratios])
    return table(["validation of", "ranks", "stock, ms", "ours", "stock again (the noise)"], rows)


class Numbers(Dataset):
    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitems__(self, indices: list[int]) -> Tensor:
        return torch.tensor(indices)


class Embedder(pl.LightningModule):
    def validation_step(self, ids: Tensor) -> dict[str, Tensor]:
        return {"features": ids.float()[:, None].repeat(1, 64), "id": ids}


def measure_outputs(device: torch.device, machine: Machine, count: int) -> dict[str, float]:
    def validate(rows: int) -> dict[str, Tensor]:
        outputs = dp.GatherOutputs()
        trainer = pl.Trainer(strategy="distplug", callbacks=outputs, **machine.trainer_args(), **QUIET)
        trainer.validate(Embedder(), DataLoader(Numbers(rows), 256, collate_fn=lambda ids: ids), verbose=False)
        return outputs.outputs[0]

    assert torch.equal(validate(2000)["id"], torch.arange(2000))
    peak = peak_bytes(partial(validate, count), torch.device("cpu"))
    return {"memory": peak / (count * (64 * 4 + 8)), **median_times({"time": partial(validate, count)}, 5)}


def outputs(machine: Machine, quick: bool) -> str:
    rows = []
    for ranks in machine.rank_counts([2] if quick else [2, 4]):
        for count in [100_000] if quick else [100_000, 1_000_000]:
            used = worst(machine.run(ranks, measure_outputs, machine, count))
            rows.append([ranks, f"{count:,}", ms(used["time"]), f"{used['memory']:.2f}x"])
    return table(["ranks", "rows", "validation, ms", "peak memory / result"], rows)


def run(devices: str = "cpu", quick: bool = False) -> str:
    machine = Machine(devices)
    return "\n\n".join(
        [
            "Distance from the one-device score on the worst rank, for an untrained MLP on 101 digits in batches of 8:",
            errors(machine, quick),
            "Time of a whole `trainer.validate` of about 100 batches of 64 a rank. The model is a small MLP, so any "
            "overhead shows. Our gain is from a cheaper `self.log`. A ratio is the median over rounds.",
            cost(machine, quick),
            "`GatherOutputs`, with rows of 64 floats and an id:",
            outputs(machine, quick),
        ]
    )
