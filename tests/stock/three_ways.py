"""Run a module on one device, under stock DDP and under ours. Ours may be further from one device only if it warns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import lightning.pytorch as pl
import torch
import torch.distributed as dist

from tests.evaluation.scoring import numbers, warnings_given
from tests.ranks import QUIET

TOLERANCE = 1e-5


@dataclass
class Case:
    module: Callable
    loaders: Callable  # from a batch size
    batch_size: int  # of a rank
    batch_is_global: bool = False  # the steps use all ranks' batches, so one device gets them as one
    stock_runs: bool = True  # false where it would hang or raise
    options: dict = field(default_factory=dict)


def _score(trainer, case, batch_size):
    torch.manual_seed(0)
    with warnings_given() as warned:
        trainer.validate(case.module(), case.loaders(batch_size), verbose=False)
    return numbers(trainer.callback_metrics), warned


def three_ways(hardware, ranks, cases):
    """Check every case on every rank. Return, by name, one device's scores, and ours with our warnings on rank 0."""

    def on_ranks():
        return {
            (name, strategy): _score(hardware.trainer(strategy, **case.options), case, case.batch_size)
            for name, case in cases.items()
            for strategy in ["distplug", "ddp"][: 1 + case.stock_runs]
        }

    by_rank, results = hardware.run(ranks, on_ranks, deadline=240), {}
    for name, case in cases.items():
        assert not dist.is_initialized()
        alone = pl.Trainer(accelerator="cpu", devices=1, **case.options, **QUIET)
        one, _ = _score(alone, case, case.batch_size * (ranks if case.batch_is_global else 1))
        ours, warned = by_rank[0][name, "distplug"]
        assert one and ours.keys() == one.keys(), name
        for key, right in one.items():
            stock = by_rank[0][name, "ddp"][0][key] if case.stock_runs else right
            is_told = any(repr(key.partition("/dataloader")[0]) in text for text in warned)
            for rank, runs in enumerate(by_rank):
                value = runs[name, "distplug"][0][key]
                assert is_told or _gap(value, right) <= _gap(stock, right) + TOLERANCE, (
                    f"{name}: {key} is {value} on rank {rank}, {stock} under stock and {right} on one device"
                )
        results[name] = one, ours, warned
    return results


def _gap(value, right):
    if math.isnan(value) or math.isnan(right):
        return 0 if math.isnan(value) and math.isnan(right) else math.inf
    return abs(value - right) / max(1, abs(right))
