"""`torch.compile(module)` traces the steps, and with them every collective that they call."""

import pytest
import torch
import torchmetrics as tm

import lightning_distplug as dp
from tests.evaluation.scoring import Scorer, assert_exact, evaluate, loader
from tests.ranks import run_ranks


class Calling(Scorer):
    def __init__(self):
        super().__init__()
        self.running = tm.SumMetric(dist_sync_on_step=True)

    def validation_step(self, batch):
        if not dp.is_stand_in(self.trainer):
            self.batches.append((0, batch["id"].tolist()))
        score, strategy = batch["score"], self.trainer.strategy
        strategy.barrier()
        totals = {
            "all_gather": self.all_gather(score).sum(),
            "gather": dp.gather({"score": score})["score"].sum(),
            "shuffle": dp.gather(dp.shuffle(score)[0]).sum(),
            "reduce": strategy.reduce(score.sum(), reduce_op="sum"),
            "metric": self.running(score),
        }
        self.log_dict(totals, reduce_fx="sum")


@pytest.mark.slow
def test_a_compiled_module_gives_one_devices_numbers():
    runs = run_ranks(2, evaluate, lambda: loader(11), module=lambda: torch.compile(Calling(), backend="eager"))
    assert_exact(runs, evaluate(lambda: loader(11), module=Calling), order=sorted)
