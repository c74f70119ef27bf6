"""Modules that are right under stock DDP are right under ours, or are told what to set."""

import random
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from torch.utils.data import DataLoader
from torchmetrics.functional.classification import binary_average_precision

import lightning_distplug as dp
from tests.evaluation.scoring import make_trainer, warnings_given
from tests.hardware import Hardware
from tests.marks import exhaustive
from tests.ranks import run_ranks
from tests.stock import idioms
from tests.stock.three_ways import Case, three_ways

CONTRASTIVE = (
    idioms.Contrastive,
    idioms.PicksItsOwn,
    idioms.WithOurGather,
    idioms.WithTorchsAutogradGather,
    idioms.WithAGatherLayer,
    idioms.SigmoidRing,
    idioms.Centred,
)


def test_steps_that_talk_give_one_devices_numbers_at_the_global_batch(hardware):
    ranks = 3 if hardware.simulated else 2
    cases = {each.__name__: Case(each, idioms.pairs(96 - 6), 24 // ranks, True) for each in CONTRASTIVE}
    cases["identity"] = Case(idioms.Contrastive, idioms.identity(60), 16, True)
    results = three_ways(hardware, ranks, cases)
    for name, (one, ours, warned) in results.items():
        assert (ours, warned) == (pytest.approx(one, abs=1e-5), []), name
    assert results["identity"][1]["top1"] == 1


def test_samples_left_over_count_once_also_where_a_rank_stands_in(hardware):
    def run():
        scores = {}
        for count in (41, 2):
            for module in CONTRASTIVE:
                data = idioms.pairs(count) if module is idioms.Centred else idioms.identity(count)
                (scores[module.__name__, count],) = hardware.trainer().validate(module(), data(8), verbose=False)
        return scores

    first, *others = hardware.run(3, run)
    assert others == [first] * 2
    for (name, count), scores in first.items():
        if name == "Centred":
            assert [scores[key] for key in ("samples", "counted", "listed")] == [count] * 3
            assert scores["mean label"] == pytest.approx((torch.arange(count) * 4 // count).float().mean())
        elif name != "SigmoidRing":
            assert scores["top1"] == 1, name


class OwnLists(pl.LightningModule):
    def __init__(self, score, sized=False):
        super().__init__()
        self.score, self.sized, self.lists = score, sized, {}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.lists.setdefault(dataloader_idx, []).append(batch)

    def on_validation_epoch_end(self):
        for index, batches in self.lists.items():
            self.log(
                f"score {index}",
                self.score(batches),
                sync_dist=True,
                batch_size=sum(map(len, batches)) if self.sized else None,
            )


def average_precision(batches):
    scores, labels = torch.cat(batches).T
    return binary_average_precision(scores, labels.long())


class Counting(pl.LightningModule):
    def __init__(self, talk):
        super().__init__()
        self.talk = talk

    def validation_step(self, batch):
        self.log("count", float(len(self.talk(self, batch))), reduce_fx="sum")


def test_numbers_that_cannot_be_merged_are_named():
    scored = torch.stack([(torch.arange(16) * 0.05 + torch.arange(16) % 3 * 0.08), (torch.arange(16) >= 8).float()], 1)

    def two(size):
        return [DataLoader(torch.arange(7.0), size), DataLoader(torch.arange(10.0, 410.0), size)]

    def one(size):
        return DataLoader(torch.arange(22.0), size)

    def after_a_barrier(module, batch):
        module.trainer.strategy.barrier()
        return batch

    cases = {
        "precision": Case(partial(OwnLists, average_precision), partial(DataLoader, scored), 4),
        "two means": Case(partial(OwnLists, lambda batches: torch.cat(batches).mean()), two, 4),
        "two sized means": Case(partial(OwnLists, lambda batches: torch.cat(batches).mean(), sized=True), two, 4),
        "barrier": Case(partial(Counting, after_a_barrier), one, 4),
        "gathered": Case(partial(Counting, lambda module, batch: module.all_gather(batch).flatten()), one, 4),
        "weighted steps": Case(idioms.WeightedSteps, idioms.pairs(29), 4),
        "bank": Case(idioms.NearestNeighbour, lambda size: [idioms.pairs(count)(size) for count in (30, 14)], 4),
    }
    results = three_ways(Hardware(), 2, cases)
    for name in ("two sized means", "barrier", "gathered", "weighted steps", "bank"):
        assert results[name][1] == pytest.approx(results[name][0], abs=1e-5), name
    assert results["two sized means"][1]["score 0"] == 3
    assert results["barrier"][1]["count"] == 22
    warned = {name: each[2] for name, each in results.items()}
    assert warned["two sized means"] == warned["barrier"] == warned["bank"] == warned["precision"] == []
    (gathered,) = warned["gathered"]
    assert "'count'" in gathered and "global already" in gathered
    assert "as `batch_size`" in warned["two means"][0]


def _reduced(values):
    total = torch.stack([values.sum(), values.new_tensor(len(values))])
    if dist.is_initialized():
        dist.all_reduce(total)
    return total[0] / total[1]


IN_STEPS = {
    "mean": lambda m, x: m.log("mean", x.mean()),
    "synced mean": lambda m, x: m.log("synced mean", x.mean(), sync_dist=True),
    "sum": lambda m, x: m.log("sum", x.sum(), reduce_fx="sum"),
    "count": lambda m, x: m.log("count", float(len(x)), reduce_fx="sum", sync_dist=True),
    "max": lambda m, x: m.log("max", x.max(), reduce_fx="max", sync_dist=True),
    "metric": lambda m, x: (m.metric.update(x), m.log("metric", m.metric)),
    "compute": lambda m, x: (m.running.update(x), m.running.compute()),
    "gathered": lambda m, x: m.log("gathered", m.all_gather(x).mean(), sync_dist=True),
    "barrier": lambda m, x: m.trainer.strategy.barrier(),
    "raw": lambda m, x: m.log("raw", _reduced(x), sync_dist=True),
}
AT_THE_END = {
    "own mean": lambda m: m.log("own mean", torch.cat(m.kept).mean(), sync_dist=True),
    "own means": lambda m: m.log("own means", torch.stack([each.mean() for each in m.kept]).mean(), sync_dist=True),
    "own median": lambda m: m.log("own median", torch.cat(m.kept).median(), sync_dist=True),
    "own sum": lambda m: m.log("own sum", torch.cat(m.kept).sum(), reduce_fx="sum", sync_dist=True),
    "all rows": lambda m: m.log("all rows", m.all_gather(torch.cat(m.kept)).std()),
    "by hand": lambda m: m.log("by hand", _reduced(torch.cat(m.kept))),
}


class Assembled(pl.LightningModule):
    def __init__(self, in_steps, at_the_end):
        super().__init__()
        self.in_steps, self.at_the_end, self.kept = in_steps, at_the_end, []
        self.metric, self.running = tm.MeanMetric(), tm.SumMetric()

    def validation_step(self, batch):
        if not dp.is_stand_in(self.trainer):
            self.kept.append(batch)
        for name in self.in_steps:
            IN_STEPS[name](self, batch)

    def on_validation_epoch_end(self):
        if "compute" in self.in_steps:
            self.log("compute", self.running.compute())
        for name in self.at_the_end:
            AT_THE_END[name](self)


@pytest.mark.parametrize("ranks", [exhaustive(2), 3])
def test_random_modules(ranks):
    draw, cases = random.Random(ranks), {}
    for seed in range(15):
        values = torch.rand(draw.randint(ranks, 40), generator=torch.Generator().manual_seed(seed))
        values = values.sort().values if draw.random() < 0.5 else values
        parts = draw.sample(list(IN_STEPS), draw.randint(1, 3)), draw.sample(list(AT_THE_END), 2)
        size = draw.randint(1, 7)
        cases[str((parts, len(values), size))] = Case(partial(Assembled, *parts), partial(DataLoader, values), size)
    three_ways(Hardware(), ranks, cases)


def test_a_sum_that_differs_only_in_a_late_step_is_added_up():
    class Errors(pl.LightningModule):
        def validation_step(self, batch):
            everyones = self.all_gather(batch).flatten()
            self.log("errors", (batch >= 585).sum().float(), reduce_fx="sum")
            self.log("global", (everyones >= 585).sum().float(), reduce_fx="sum")

    case = Case(Errors, partial(DataLoader, torch.arange(600.0)), 1)
    one, ours, (warned,) = three_ways(Hardware(), 2, {"late": case})["late"]
    assert ours == one == {"errors": 15, "global": 15}
    assert "'global'" in warned


def test_sums_that_would_count_each_rank_twice_are_named():
    class ReducingAgain(pl.LightningModule):
        def validation_step(self, batch):
            self.log("count", float(len(batch)), reduce_fx="sum")

        def on_validation_epoch_end(self):
            total = self.trainer.strategy.reduce(self.trainer.callback_metrics["count"].clone(), reduce_op="sum")
            self.log("total", total)

    class Listing(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.rows = []

        def validation_step(self, batch):
            self.rows.extend(batch.tolist())
            _reduced(batch)

        def on_validation_epoch_end(self):
            self.log("median", torch.tensor(self.rows).median())
            self.log("synced median", torch.tensor(self.rows).median(), sync_dist=True)
            self.log("rows", float(len(self.rows)), reduce_fx="sum", sync_dist=True)

    def run(module, *callbacks):
        with warnings_given() as warned:
            trainer = make_trainer(callbacks=list(callbacks))
            (scores,) = trainer.validate(module(), DataLoader(torch.arange(9.0), 4), verbose=False)
        return scores, warned

    first, second = run_ranks(2, lambda: (run(ReducingAgain), run(Listing), run(Listing, dp.GatherLists(["rows"]))))
    (_, (again,)), (_, own_lists), (scores, (summed,)) = first
    assert "'count'" in again and "reduces it again" in again
    assert any("'median'" in each and "GatherLists" in each for each in own_lists)
    assert scores["median"] == scores["synced median"] == run(Listing)[0]["median"] == 4
    assert "'rows'" in summed and "global already" in summed
    assert [len(warned) for _, warned in second] == [0, 1, 0]  # the stand-in's list is named, unless it is gathered
