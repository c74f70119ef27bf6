"""Plot the MoCo example on 1, 2 and 3 ranks, beside stock DDP: python -m benchmarks.training_plot"""

import sys
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor

import lightning_distplug as dp
from tests.ranks import QUIET, run_ranks

STEPS, BATCH, MICRO_BATCH = 20, 48, 16
ROOT = Path(__file__).parent.parent


class Course(pl.Callback):
    """Keeps the mean loss over ranks, and every 100th weight of the query encoder."""

    def __init__(self) -> None:
        self.losses: list[Tensor] = []
        self.weights: list[Tensor] = []

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        self.weights.append(torch.nn.utils.parameters_to_vector(module.encoder_q.parameters()).detach()[::100].clone())

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        self.losses.append(dp.gather(outputs["loss"] * len(batch[0])).sum() / BATCH)
        self.on_train_start(trainer, module)


def course(contender: str, precision: Any) -> tuple[Tensor, Tensor]:
    sys.path.insert(0, str(ROOT / "examples"))
    from moco_resnet import Digits, ResNetMoCo

    pl.seed_everything(0)
    ranks, record = dist.get_world_size(), Course()
    strategy: Any = "ddp"
    if contender == "ours":
        encoders = ["encoder_q", "encoder_k"]
        strategy = dp.DistPlugStrategy(exact_train=True, micro_batch_size=MICRO_BATCH, micro_batch_modules=encoders)
    options = {"accelerator": "cpu", "devices": ranks, "max_steps": STEPS, "limit_val_batches": 0, **QUIET}
    trainer = pl.Trainer(
        strategy=strategy, precision=precision, callbacks=[record, dp.BatchShuffle("encoder_k")], **options
    )
    trainer.fit(ResNetMoCo(), Digits(BATCH if contender == "ours" else BATCH // ranks))
    return torch.stack(record.losses), torch.stack(record.weights)


def main() -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    steps = range(1, STEPS + 1)
    for contender, bits, style in (("ours", 32, "-"), ("ours", 64, ":"), ("stock", 32, "--")):
        runs = {ranks: run_ranks(ranks, course, contender, f"{bits}-true", deadline=1800)[0] for ranks in (1, 2, 3)}
        alone = runs[1][1]
        for ranks, (losses, weights) in runs.items():
            label = f"{contender}, {ranks} rank{'s' * (ranks > 1)}, float{bits}"
            look = {"linestyle": style, "color": f"C{ranks - 1 + 3 * (contender == 'stock')}", "linewidth": 1.2}
            if bits == 32:
                left.plot(steps, losses, label=label, **look)
            if ranks > 1:
                gaps = (weights - alone)[1:].norm(dim=1) / (alone[1:] - alone[0]).norm(dim=1)
                right.semilogy(steps, gaps, label=None if bits == 32 else label, **look)
                print(f"{label}: {gaps[0]:.1e} after one step, {gaps[-1]:.1e} after {STEPS}", flush=True)
    left.set(xlabel="step", title="loss", xticks=steps[4::5])
    right.set(
        xlabel="step",
        title="distance from one rank's weights,\nover the distance that those have moved",
        xticks=steps[4::5],
    )
    figure.legend(loc="outside right center", fontsize="small", frameon=False)
    figure.savefig(ROOT / "docs" / "training.png", dpi=110)


if __name__ == "__main__":
    main()
