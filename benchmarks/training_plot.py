"""Plot the language model example's loss on 1, 2 and 3 ranks: python -m benchmarks.training_plot"""

import re
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from matplotlib.figure import Figure
from torch.utils.data import DataLoader, DistributedSampler

import lightning_distplug as dp
from tests.ranks import QUIET, run_ranks

MODEL, STEPS, BATCH = "distilbert/distilgpt2", 16, 6
ROOT = Path(__file__).parent.parent


def sentences() -> list[str]:
    """Return sentences of Python's language reference, which comes with the interpreter."""
    text = " ".join(" ".join(topics[name] for name in ("objects", "naming", "exceptions", "execmodel")).split())
    return list(dict.fromkeys(re.findall(r"[A-Z][a-z][^.]{8,200}\.", text)))[: STEPS * BATCH]


class Losses(pl.Callback):
    """Takes the mean over all ranks' tokens, for stock DDP too."""

    def __init__(self) -> None:
        self.values: list[float] = []

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, *_: Any) -> None:
        losses, tokens = dp.gather((outputs["loss"], outputs["num_items"]))
        self.values.append(((losses * tokens).sum() / tokens.sum()).item())


def losses(contender: str) -> list[float]:
    """All contenders get the same texts in each step."""
    sys.path.insert(0, str(ROOT / "examples"))
    from finetune_lm import LanguageModel, make_loader

    texts, ranks, record = sentences(), dist.get_world_size(), Losses()
    collate = make_loader(texts, MODEL, BATCH).collate_fn
    strategy: Any = {"one device": "auto", "stock": "ddp"}.get(contender) or dp.DistPlugStrategy(exact_train=True)
    loader = DataLoader(texts, BATCH, collate_fn=collate)
    if contender == "stock":
        loader = DataLoader(texts, BATCH // ranks, sampler=DistributedSampler(texts, shuffle=False), collate_fn=collate)
    options = {"accelerator": "cpu", "devices": ranks, "max_epochs": 1, "gradient_clip_val": 1.0, **QUIET}
    pl.Trainer(strategy=strategy, callbacks=record, **options).fit(LanguageModel(MODEL, 3e-2), loader)
    return record.values


def main() -> None:
    (oracle,) = run_ranks(1, losses, "one device", deadline=1800)
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    steps = range(1, len(oracle) + 1)
    left.plot(steps, oracle, color="0.8", linewidth=6, label="plain Lightning, one device")
    for contender, ranks in [("exact_train", 1), ("exact_train", 2), ("exact_train", 3), ("stock", 2), ("stock", 3)]:
        values = run_ranks(ranks, losses, contender, deadline=1800)[0]
        style = "--" if contender == "stock" else ".-"
        (line,) = left.plot(steps, values, style, linewidth=1, label=f"{contender}, {ranks} rank{'s' * (ranks > 1)}")
        gaps = [abs(ours - theirs) for ours, theirs in zip(values, oracle, strict=True)]
        right.plot(steps, gaps, style, linewidth=1, color=line.get_color())
    left.set(xlabel="step", title="loss for each token")
    right.set_yscale("symlog", linthresh=1e-6)
    right.set(xlabel="step", title="distance from one device's loss")
    figure.legend(loc="outside right center", fontsize="small", frameon=False)
    figure.savefig(ROOT / "docs" / "training.png", dpi=110)


if __name__ == "__main__":
    main()
