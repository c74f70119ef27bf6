"""`distplug demo`: train MoCo with and without the batch shuffle, and report both."""

import argparse
import importlib.util
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import lightning.pytorch as pl
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from lightning_distplug.callbacks.batch_shuffle import BatchShuffle
from lightning_distplug.callbacks.gather_outputs import GatherOutputs
from lightning_distplug.callbacks.rank_logging import RankLogging
from lightning_distplug.trainer import DistPlugTrainer

History = Sequence[Mapping[str, float]]
_SCORES = {"pretext_accuracy": "pretext accuracy", "few_label_accuracy": "few-label accuracy"}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("distplug demo", description="Train MoCo on digits with and without the shuffle.")
    parser.add_argument("--devices", default="4xcpu", help="a device string (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=40, help="for each of the two runs (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default="distplug_demo", help="the plot's folder (default: %(default)s)")
    args = parser.parse_args(argv)
    if not all(map(importlib.util.find_spec, ("sklearn", "matplotlib"))):
        parser.exit(1, 'The demo needs the "demo" extra. In a clone of the project, run: pip install ".[demo]"\n')
    if args.epochs < 1 or not 0 <= args.seed < 2**32:
        parser.error(f"--epochs must be 1 or more, and --seed from 0 to {2**32 - 1}.")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    try:
        trainers = {"no shuffle": _trainer(args), "shuffle": _trainer(args, BatchShuffle("encoder_k"))}
        args.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, MisconfigurationException, OSError) as error:
        parser.error(str(error))

    from lightning_distplug.demos.digits_task import LABELS, DigitsMoCo  # needs the extra

    histories = {}
    for name, trainer in trainers.items():
        pl.seed_everything(args.seed, verbose=False)
        model = DigitsMoCo()
        if trainer.is_global_zero:
            print(f"Training on {args.devices}: {name}", flush=True)
        trainer.fit(model)
        histories[name] = model.history
    if trainer.is_global_zero:
        print(_table(histories))
        print("Pretext accuracy is the last epoch's; a high one can mean cheating through BatchNorm statistics.")
        print(f"Few-label accuracy is 1-NN on the held-out images, with {LABELS} labels.")
        print(f"Plot: {_plot(histories, args.out / 'moco.png')}")


def _trainer(args: argparse.Namespace, *callbacks: pl.Callback) -> pl.Trainer:
    return DistPlugTrainer(
        devices=args.devices,
        strategy="distplug",
        callbacks=[*callbacks, GatherOutputs(), RankLogging(), TQDMProgressBar(refresh_rate=10)],
        max_epochs=args.epochs,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )


def _table(histories: Mapping[str, History]) -> str:
    lines = ["", " " * 20 + "".join(f"{name:>12}" for name in histories)]
    for key, label in _SCORES.items():
        lines.append(f"{label:20}" + "".join(f"{history[-1][key]:12.1%}" for history in histories.values()))
    lines.append(f"{'rows gathered':20}" + "".join(f"{history[-1]['rows']:12.0f}" for history in histories.values()))
    return "\n".join([*lines, ""])


def _plot(histories: Mapping[str, History], path: Path) -> Path:
    from matplotlib.figure import Figure  # needs the extra

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (key, label) in zip(figure.subplots(1, 2), _SCORES.items(), strict=True):
        for name, history in histories.items():
            axes.plot(range(1, len(history) + 1), [100 * epoch[key] for epoch in history], ".-", label=name)
        axes.set(xlabel="epoch", ylabel="%", title=label)
        axes.legend()
    figure.savefig(path, dpi=110)
    return path
