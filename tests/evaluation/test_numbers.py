"""Logged values and torchmetrics equal one device's."""

from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from lightning.pytorch.loggers import Logger
from torch.utils.data import DataLoader

import lightning_distplug as dp
from lightning_distplug.collectives.channel import Channel
from tests.evaluation.scoring import (
    Samples,
    Scorer,
    Stream,
    compare,
    evaluate,
    loader,
    make_trainer,
    numbers,
    warnings_given,
)
from tests.ranks import run_ranks


class Recording(Logger):
    name, version = "recording", 0

    def __init__(self):
        self.rows = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.rows.setdefault(name, []).append((step, value))


@pytest.mark.parametrize("steps", [(3, 2, 2), (0, 3, 1)])
def test_a_step_value_is_over_the_ranks_that_have_that_step(steps):
    class Stepwise(pl.LightningModule):
        def validation_step(self, batch, batch_idx):
            value = 10.0 * batch_idx + self.global_rank
            for name in ("mean", "sum", "max") if self.global_rank % 2 else ("max", "sum", "mean"):
                self.log(name, value, on_step=True, on_epoch=False, sync_dist=True, reduce_fx=name, prog_bar=True)
            if (self.global_rank, batch_idx) == (1, 1):
                self.log("rare", 5.0, on_step=True, on_epoch=False, sync_dist=True)

        def on_validation_batch_end(self, outputs, batch, batch_idx):
            assert self.trainer.progress_bar_metrics["sum"] == sum(values[batch_idx])
            self.log("late", float(self.global_rank), on_step=True, on_epoch=False, sync_dist=True, reduce_fx="max")

    values = [[10.0 * step + rank for rank in range(3) if step < steps[rank]] for step in range(3)]

    def run():
        trainer = make_trainer(logger=Recording())
        trainer.validate(Stepwise(), DataLoader(Stream(*steps)), verbose=False)
        return trainer.logger.rows

    rows = run_ranks(3, run)[0]
    for name, reduce in {"mean": lambda each: sum(each) / len(each), "sum": sum, "max": max}.items():
        assert rows[name] == list(enumerate(map(reduce, values)))
    assert rows["rare"] == [(1, 5.0)]
    assert rows["late"] == [(step, max(each) % 10) for step, each in enumerate(values)]


def zoo():
    return {
        "pearson": tm.PearsonCorrCoef(),
        "spearman": tm.SpearmanCorrCoef(),
        "r2": tm.R2Score(),
        "psnr": tm.image.PeakSignalNoiseRatio(data_range=1.0),
        "sum of two": tm.MeanSquaredError() + tm.MeanAbsoluteError(),
        "wrapped": tm.wrappers.MultioutputWrapper(tm.MeanSquaredError(), 1),
    }


class ByHand(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.collection = tm.MetricCollection([tm.Precision("binary"), tm.Recall("binary"), tm.AUROC("binary")])
        self.logged = self.collection.clone(prefix="logged ")
        self.unregistered = zoo()
        self.retrieval, self.everything = tm.retrieval.RetrievalMAP(), tm.CatMetric()
        self.synced_each_step = tm.MeanMetric(dist_sync_on_step=True)

    def validation_step(self, batch):
        score, label = batch["score"], batch["label"].int()
        self.collection.update(score, label)
        self.logged(score, label)
        self.log_dict(self.logged)
        for name, metric in self.unregistered.items():
            metric.update(*(each[:, None] if name == "wrapped" else each for each in (score, batch["id"].sqrt())))
        self.retrieval.update(score, label, batch["id"] % 3)
        self.everything.update(batch["id"])
        self.everything.compute()  # leaves a cached result on ranks that have no later step
        self.synced_each_step(score)
        self.log("synced each step", self.synced_each_step)

    def on_validation_epoch_end(self):
        self.log_dict(self.collection.compute())
        self.log_dict({name: metric.compute() for name, metric in self.unregistered.items()}, sync_dist=True)
        self.log("retrieval", self.retrieval.compute())
        self.log("in order", float(self.everything.compute().diff().eq(1).all()))


@pytest.mark.parametrize("data", [loader(29), DataLoader(Stream(7, 0, 3), 4), DataLoader(Stream(0, 5, 0), 4)])
def test_metrics_and_collections_logged_or_computed_by_hand(data):
    whole = dp.DistPlugStrategy(eval_batches="whole")
    assert compare(3, lambda: data, module=ByHand, strategy=whole)[2]["metrics"]["in order"] == 1


def test_a_list_metric_can_be_computed_after_the_run_with_an_empty_rank():
    def run():
        model = ByHand()
        make_trainer().validate(model, loader(2), verbose=False)
        model.collection["BinaryAUROC"]._computed = None
        return numbers(model.collection.compute())

    assert run_ranks(3, run) == [run()] * 3


@pytest.mark.parametrize("count", [2, 29])
def test_values_from_a_ranks_own_list(count):
    class OwnList(Scorer):
        def on_validation_epoch_end(self):
            ids = torch.tensor([number for _, batch in self.batches for number in batch], dtype=torch.float32)
            self.log("own mean", ids.mean(), sync_dist=True)
            self.log("own weighted", ids.mean(), sync_dist=True, batch_size=len(ids))
            self.log("own count", float(len(ids)), sync_dist=True, reduce_fx="sum")
            self.log("global count", float(len(dp.gather(ids))), reduce_fx="sum")
            if len(ids):
                self.log("own max", ids.max(), sync_dist=True, reduce_fx="max")
            if self.trainer.is_global_zero:  # a read that no other rank makes
                assert self.trainer.callback_metrics["own count"] == count

    compare(3, lambda: loader(count), module=OwnList)


def test_a_mean_over_shares_of_the_users_own_is_stocks_until_the_user_weighs_them():
    class PerSite(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.ids = []

        def validation_step(self, batch):
            self.ids += batch["id"].tolist()

        def on_validation_epoch_end(self):
            for name, weight in {"unsaid": None, "by site": 1, "by sample": len(self.ids)}.items():
                self.log(name, sum(self.ids) / len(self.ids), sync_dist=True, batch_size=weight)

    def scores(strategy, is_stream):
        data = Stream(6, 8) if is_stream else [Samples(6), Samples(8, first=6)][dist.get_rank()]
        with warnings_given() as warned:
            trainer = make_trainer(strategy, use_distributed_sampler=False)
            (values,) = trainer.validate(PerSite(), DataLoader(data, 4), verbose=False)
        return values, [each for each in warned if "counts all ranks alike" in each]

    cases = run_ranks(2, lambda: [(scores("ddp", each), scores("distplug", each)) for each in (False, True)])[0]
    for (stock, _), (ours, warned) in cases:
        assert ours == stock == {"unsaid": 6, "by site": 6, "by sample": 6.5}
        assert ["'unsaid'" in each for each in warned] == [True]


def test_unsynced_epoch_end_values_that_differ_are_reported():
    class Local(Scorer):
        def on_validation_epoch_end(self):
            self.log("local", self.global_rank + 1.0)
            self.log("private", self.global_rank + 1.0, rank_zero_only=True)

    def run():
        if dist.get_rank():
            return evaluate(lambda: loader(8), module=Local)
        with pytest.warns(UserWarning, match="'local'.*pass `sync_dist=True`"):
            return evaluate(lambda: loader(8), module=Local)

    assert [(each["metrics"]["local"], each["metrics"]["private"]) for each in run_ranks(2, run)] == [(1, 1), (1, 2)]


def test_an_idle_ranks_state_counts_if_it_was_set_without_an_update():
    class Carried(Scorer):
        def __init__(self):
            super().__init__()
            self.total = tm.SumMetric()
            self.total.sum_value += 10

        def validation_step(self, batch):
            self.total.update(1)
            self.log("total", self.total)

    assert [run["metrics"] for run in run_ranks(2, evaluate, lambda: loader(1), module=Carried)] == [{"total": 21}] * 2


def test_sync_dist_group():
    def run():
        group = [dist.new_group([0, 1]), dist.new_group([2])][dist.get_rank() // 2]

        class Grouped(pl.LightningModule):
            def validation_step(self, batch):
                self.log("count", float(len(batch["id"])), reduce_fx="sum", sync_dist=True, sync_dist_group=group)

        return evaluate(lambda: loader(14), module=Grouped)["metrics"]["count"]

    assert run_ranks(3, run) == [10, 10, 4]


def test_sized_loaders_and_streams_send_nothing_for_a_step():
    class Plain(pl.LightningModule):
        def validation_step(self, batch):
            self.log("mean", batch["score"].mean(), sync_dist=True)

    def swaps(data):
        with mock.patch.object(Channel, "swap", autospec=True, side_effect=Channel.swap) as swap:
            evaluate(lambda: data, module=Plain)
        return swap.call_count

    def check():
        assert 0 < swaps(loader(9)) == swaps(loader(201))
        assert swaps(DataLoader(Stream(1, 2))) == swaps(DataLoader(Stream(50, 9)))

    run_ranks(2, check)
