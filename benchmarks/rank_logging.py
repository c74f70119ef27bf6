"""What a suppressed log record costs, beside a plain `logging.Filter` that drops it.

Run it with `python -m benchmarks.rank_logging`.
"""

import argparse
import contextlib
import io
import logging
import os
import statistics
import time
from collections.abc import Iterator
from functools import partial
from unittest import mock

import lightning.pytorch as pl
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_only

from lightning_distplug import RankFilter, RankLogging, parse_devices

BASELINE = "plain `logging.Filter`"


@contextlib.contextmanager
def _filtered(handler: logging.Handler, log_filter: logging.Filter, **variables: str) -> Iterator[None]:
    handler.addFilter(log_filter)
    with mock.patch.dict(os.environ, variables):
        yield
    handler.removeFilter(log_filter)


@contextlib.contextmanager
def _filtered_in_group(handler: logging.Handler, backend: str) -> Iterator[None]:
    # A second process would compete for the cores, so the group has one rank and the filter waits for another.
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        with _filtered(handler, RankFilter(filter_fn=lambda rank: rank == 1)):
            yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _under_callback() -> Iterator[None]:
    # A Trainer that takes itself for rank 1 of 2. It is never launched.
    with mock.patch.dict(os.environ, LOCAL_RANK="1"), mock.patch.object(rank_zero_only, "rank", 1):
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False, enable_checkpointing=False)
    callback, module = RankLogging(), pl.LightningModule()
    callback.setup(trainer, module, "fit")
    yield
    callback.teardown(trainer, module, "fit")


def run(devices: str = "cpu", quick: bool = False) -> str:
    """Return a Markdown table. `devices` only picks the group's backend, for logging touches no device."""
    backend = "nccl" if parse_devices(devices).trainer_args()["accelerator"] == "cuda" else "gloo"
    rounds, calls = (3, 500) if quick else (41, 5000)
    stream = io.StringIO()
    handler = logging.StreamHandler(stream)
    logger = logging.Logger("benchmark", logging.INFO)
    logger.addHandler(handler)
    cases = {
        BASELINE: partial(_filtered, handler, logging.Filter("another")),
        f"`RankFilter`, in a {backend} group": partial(_filtered_in_group, handler, backend),
        **{
            f"`RankFilter`, no group, `{name}` set": partial(_filtered, handler, RankFilter(), **{name: "1"})
            for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID")
        },
        "`RankLogging`": _under_callback,
    }
    micros: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            with case():
                start = time.process_time()
                for step in range(calls):
                    logger.info("step %d", step)
                micros[name].append((time.process_time() - start) / calls * 1e6)
    if stream.getvalue():
        raise AssertionError("A record was not suppressed, so these times measure something else.")
    logger.info("shown")
    if not stream.getvalue():
        raise AssertionError("The logger drops records by itself, so these times measure something else.")

    lines = ["| a `logger.info` call dropped by | microseconds | ratio |", "|---|---|---|"]
    for name, times in micros.items():
        ratio = statistics.median(ours / plain for ours, plain in zip(times, micros[BASELINE], strict=True))
        lines.append(f"| {name} | {statistics.median(times):.2f} | {ratio:.2f} |")
    return "\n".join([*lines, "", f"Medians of {rounds} interleaved rounds of {calls} calls, in CPU time."])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="cpu", help="a device string; it picks the process group's backend")
    parser.add_argument("--quick", action="store_true", help="a few short rounds, to see that it runs")
    print(run(**vars(parser.parse_args())))
