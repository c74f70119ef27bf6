"""What a kill without notice costs a job: the steps that are lost, and the seconds until training goes on."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader

import lightning_distplug as dp
from benchmarks.measure import table
from tests.cluster.restarting import KILLED, Logged, launch, logged
from tests.ranks import QUIET, run_ranks
from tests.training.support import ROWS

KILLED_AT = 25
CONTENDERS = {
    "stock, `OnExceptionCheckpoint`": lambda: ("ddp", OnExceptionCheckpoint("saved")),
    "stock, `ModelCheckpoint` every 10 steps": lambda: (
        "ddp",
        ModelCheckpoint("saved", every_n_train_steps=10, save_last=True, save_top_k=0),
    ),
    "ours, `Preemptible`": lambda: ("distplug", dp.Preemptible("saved")),
}


class Heavy(Logged):
    """Its further parameters give the checkpoint some size."""

    def __init__(self, out: Path, fault: Any, parameters: int) -> None:
        super().__init__(out / "steps", fault)
        self.further = torch.nn.Parameter(torch.zeros(parameters))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return super().training_step(batch) + self.further.mean()


def fit(contender: str, out: Path, fault: Any, parameters: int, ranks: int) -> None:
    strategy, callback = CONTENDERS[contender]()
    options = {**QUIET, "enable_checkpointing": strategy == "ddp", "max_steps": KILLED_AT + 1, "limit_val_batches": 0}
    trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=ranks, callbacks=callback, **options)
    trainer.fit(Heavy(out, fault, parameters), DataLoader(ROWS / 200, 2), ckpt_path="last")


def kill_and_restart(contender: str, victim: int, parameters: int) -> tuple[int, float]:
    """Return the whole steps that were lost, and the seconds from the start of the killed step to that of the next."""
    with tempfile.TemporaryDirectory() as name:
        out = Path(name)
        codes = launch({out: 3}, fit, contender, out, ("kill", "start", KILLED_AT, victim), parameters, 3)
        assert codes[victim] == KILLED, codes
        before = logged(out)
        assert launch({out: 2}, fit, contender, out, None, parameters, 2) == [0, 0]
        step, _, moment = logged(out)[len(before)]
        return KILLED_AT - step, moment - before[-1][2]


def measure(rounds: int, parameters: int) -> list[list[Any]]:
    results: dict[tuple[int, str], list[tuple[int, float]]] = {}
    for _ in range(rounds):
        for victim in (0, 2):
            for contender in CONTENDERS:
                results.setdefault((victim, contender), []).append(kill_and_restart(contender, victim, parameters))
    return [
        [f"rank {victim}", contender, max(lost for lost, _ in runs), f"{statistics.median(s for _, s in runs):.1f}"]
        for (victim, contender), runs in results.items()
    ]


def run(devices: str = "cpu", quick: bool = False) -> str:
    """It runs on the CPU whatever the `devices`: ranks that wait for a dead one on NCCL need a launcher to end them."""
    rounds, parameters = (1, 1000) if quick else (3, 2_000_000)
    (rows,) = run_ranks(1, measure, rounds, parameters, backend=None, deadline=1800)
    return (
        f"One of 3 ranks on the CPU gets SIGKILL after {KILLED_AT} steps, and the job starts again on 2. The model has "
        f"{parameters:,} parameters. The seconds cover the survivors' save and exit, and the new ranks' start and "
        "load. The ranks are forked, so the seconds leave out Python's imports, which are the same for all.\n\n"
        + table(["killed", "contender", "steps lost", "seconds to the next step"], rows)
    )
