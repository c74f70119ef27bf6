"""Ranks that hold the same samples count once, and their data is left alone."""

from collections import UserList

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import lightning_distplug as dp
from lightning_distplug.component import Groups
from tests.evaluation.scoring import make_trainer, warnings_given
from tests.outputs.support import Counting, embed, embedded, on_disk, write
from tests.ranks import run_ranks
from tests.same import assert_same

OWN = {"use_distributed_sampler": False}


class Totals(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.metrics, self.rows = torch.nn.ModuleList(tm.SumMetric() for _ in range(2)), []

    def validation_step(self, ids, batch_idx, dataloader_idx=0):
        self.rows += ids.tolist()
        self.metrics[dataloader_idx].update(len(ids))
        self.log("metric", self.metrics[dataloader_idx])
        self.log("unsynced", float(len(ids)), reduce_fx="sum")
        self.log("synced", float(len(ids)), reduce_fx="sum", sync_dist=True, on_step=True, on_epoch=True)
        return embed(ids)


class Opaque(Dataset):
    def __init__(self, first):
        self.first = first

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.first + index


def whole_on_each_rank():
    torch.manual_seed(dist.get_rank())
    return {
        "stream": (DataLoader(Counting(12), 4), {}),
        "one replica": (DataLoader(range(12), 4, sampler=DistributedSampler(range(12), 1, 0, shuffle=False)), {}),
        "not sharded": (DataLoader(range(12), 4), OWN),
        "shuffled": (DataLoader(range(12), 4, shuffle=True), OWN),
    }


def check_counts(name, data, samples, strategy="distplug", **options):
    model, outputs = Totals(), dp.GatherOutputs()
    trainer = make_trainer(strategy, callbacks=[outputs, dp.WriteOutputs(name, "validate")], **options)
    with warnings_given() as warned:
        (scores,) = trainer.validate(model, data, verbose=False)
    assert (scores, warned) == (dict.fromkeys(["metric", "unsynced", "synced_epoch"], samples), []), (
        name,
        scores,
        warned,
    )
    assert_same([outputs.outputs, dp.read_outputs(name)], [[embedded(samples)]] * 2, name)
    assert len(on_disk(name)) == samples
    return sorted(model.rows)


def test_values_metrics_and_outputs_count_each_sample_once():
    def check():
        for name, (data, options) in whole_on_each_rank().items():
            assert check_counts(name, data, 12, **options) == list(range(12))
        assert len(check_counts("own", DataLoader(Opaque(6 * dist.get_rank()), 4), 18, **OWN)) == 6

    run_ranks(3, check)


def test_pairs_of_ranks_with_one_share_each():
    """As tensor-parallel peers have: by the user's sampler, or by the strategy's data group."""

    def check():
        rank, group = dist.get_rank(), [dist.new_group([0, 2]), dist.new_group([1, 3])][dist.get_rank() % 2]

        class InPairs(dp.DistPlugStrategy):
            def _groups_for(self, trainer):
                return Groups(control=None, data=group)

        sampler = DistributedSampler(range(13), 2, rank // 2, shuffle=False)
        own = list(range(rank // 2, 13, 2))
        assert check_counts("sampler", DataLoader(range(13), 4, sampler=sampler), 13) == own
        assert check_counts("group", DataLoader(range(13), 4), 13, InPairs()) == own

    run_ranks(4, check)


def test_each_loader_is_judged_by_itself():
    def check():
        data = [DataLoader(Counting(8), 4), DataLoader(range(6), 2)]
        return [set(each.values()) for each in make_trainer().validate(Totals(), data, verbose=False)]

    assert run_ranks(2, check) == [[{8}, {6}]] * 2


def test_ranks_that_make_something_else_of_the_same_samples_all_count():
    class ByHand(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.total = tm.SumMetric()

        def validation_step(self, ids):
            own = ids[self.global_rank :: 2]
            self.total.update(own.sum())
            self.log_dict({"count": float(len(own)), "sum": own.sum().float()}, reduce_fx="sum", sync_dist=True)
            self.log("metric", self.total)
            return ids + 100 * self.global_rank

    def check():
        outputs = dp.GatherOutputs()
        trainer = make_trainer(callbacks=[outputs, dp.WriteOutputs("out", "validate")])
        with warnings_given() as warned:
            scores = trainer.validate(ByHand(), DataLoader(Counting(8), 4), verbose=False)
        assert scores == [{"count": 8, "sum": 28, "metric": 28}]
        assert outputs.outputs[0].tolist() == dp.read_outputs("out")[0].tolist() == [*range(8), *range(100, 108)]
        return sum("the same samples" in each for each in warned)

    assert run_ranks(2, check) == [4, 0]


class Rollouts(pl.LightningModule):
    """Uses its batches as a step counter. Of 8 attempts on two ranks, 5 succeed."""

    def __init__(self, keep):
        super().__init__()
        self.kept, self.attempts, self.count = keep(self, tm.SumMetric()), tm.SumMetric(), 0

    def validation_step(self, batch, batch_idx):
        success = float(batch_idx < 2 + self.global_rank)
        self.attempts.update(1)
        self.log("logged attempts", 1.0, reduce_fx="sum", sync_dist=True)
        self.log("unsynced attempts", 1.0, reduce_fx="sum")
        if self.kept is None:
            self.count += success
        else:
            self.kept().update(success)

    def on_validation_epoch_end(self):
        successes = self.all_gather(self.count).sum() if self.kept is None else self.kept().compute()
        self.log("rate", successes / self.attempts.compute())


def in_a_submodule(module, metric):
    module.successes = metric
    return lambda: metric


def in_a_dict(module, metric):
    module.by_name = {"successes": [metric]}
    return lambda: metric


def in_a_number(module, metric):
    return None


def test_a_loader_counts_once_for_all_its_results_or_for_none():
    def scores(strategy):
        return [
            make_trainer(strategy, **OWN).validate(Rollouts(keep), data, verbose=False)[0]
            for keep in (in_a_submodule, in_a_dict, in_a_number)
            for data in (range(4), DataLoader(range(4)))
        ]

    for ours, stock in run_ranks(2, lambda: (scores("distplug"), scores("ddp"))):
        assert ours == stock == [{"rate": 0.625, "logged attempts": 8, "unsynced attempts": 4}] * 6


def test_the_metrics_of_a_collection_count_once_together():
    class Collecting(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.metrics = tm.MetricCollection({"first": tm.SumMetric(), "second": tm.SumMetric()})

        def validation_step(self, ids):
            self.metrics.update(len(ids))

        def on_validation_epoch_end(self):
            self.log_dict(self.metrics.compute())

    def scores():
        return make_trainer().validate(Collecting(), DataLoader(Counting(12), 4), verbose=False)

    assert run_ranks(2, scores) == [scores()] * 2 == [[{"first": 12, "second": 12}]] * 2


def test_what_is_no_dataloader_or_cannot_be_found_counts_as_under_stock():
    def check(strategy):
        outside = tm.SumMetric()

        class Hiding(Totals):
            def on_validation_epoch_end(self):
                outside.update(1)
                self.log("outside", outside.compute())

        with warnings_given() as warned:
            (listed,) = make_trainer(strategy).validate(Totals(), UserList(torch.arange(8).split(4)), verbose=False)
            (hidden,) = make_trainer(strategy).validate(Hiding(), DataLoader(Counting(8), 4), verbose=False)
        return listed, hidden["outside"], warned

    ours, stock = run_ranks(2, lambda: (check("distplug"), check("ddp")))[0]
    assert ours[:2] == stock[:2] == ({"metric": 16, "unsynced": 8, "synced_epoch": 16}, 2)
    assert "come from a DataLoader" in ours[2][0] and "A SumMetric still counts" in ours[2][1]


def test_augmented_copies_are_named():
    def check():
        torch.manual_seed(dist.get_rank())
        data = DataLoader(range(8), 4, collate_fn=lambda ids: torch.tensor(ids) + torch.rand(len(ids)))
        with warnings_given() as warned:
            make_trainer(**OWN).validate(Totals(), data, verbose=False)
        return ["random augmentation" in each for each in warned]

    assert run_ranks(2, check) == [[True], []]


@pytest.mark.parametrize("name", ["stream", "one replica", "not sharded"])
def test_a_resumed_predict_writes_each_sample_once(name):
    def check():
        data, options = whole_on_each_rank()[name]

        def stops(ids):  # the ranks have got differently far
            return 1 / 0 if ids[0] == 4 + 4 * dist.get_rank() else embed(ids)

        with pytest.raises(ZeroDivisionError):
            write("out", stops, data, trainer=options)
        dist.barrier()
        for _ in range(2):
            write("out", embed, data, trainer=options, resume=True)
            assert on_disk("out") == list(range(12))
            assert_same(dp.read_outputs("out"), [embedded(12)])

    run_ranks(2, check)


def test_exact_predict_returns_each_batch_once():
    class Ids(pl.LightningModule):
        def predict_step(self, ids):
            return ids

    def check():
        batches = make_trainer(dp.DistPlugStrategy(exact_predict=True)).predict(Ids(), DataLoader(Counting(6), 4))
        return [each.tolist() for each in batches]

    assert run_ranks(2, check) == [[[0, 1, 2, 3], [4, 5]]] * 2
