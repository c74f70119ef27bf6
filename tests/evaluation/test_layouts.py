"""`eval_batches`: which batches each rank gets, and how `auto` finds out."""

import itertools
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DistributedSampler

import lightning_distplug as dp
from lightning_distplug.sharding.layouts import strided
from tests.evaluation.scoring import Samples, Scorer, compare, evaluate, loader, make_trainer, warnings_given
from tests.evaluation.test_data import KINDS
from tests.evaluation.test_fit import Regressor
from tests.ranks import run_ranks


@given(st.integers(0, 60), st.integers(1, 5), st.integers(1, 7))
def test_the_global_layout_is_stocks_with_the_padding_left_out(count, ranks, size):
    shares = [list(map(list, each)) for each in strided(range(count), ranks, size)]
    assert sorted(sample for each in shares for batch in each for sample in batch) == list(range(count))
    for step in itertools.zip_longest(*shares):
        sizes = [len(batch or ()) for batch in step]
        assert sizes == sorted(sizes, reverse=True) and len(set(sizes) - {0}) == 1
    even = range(count - count % ranks)
    for rank, own in enumerate(shares):
        stock = list(BatchSampler(DistributedSampler(even, ranks, rank, shuffle=False), size, False))
        assert own[: len(stock)] == stock
        assert own[len(stock) :] == ([[len(even) + rank]] if rank < count % ranks else [])


class Noting(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.batches = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.batches.append(
            [each["id"].tolist() for each in batch] if isinstance(batch, list) else batch["id"].tolist()
        )


def test_where_stock_needs_no_padding_every_rank_gets_its_very_batches():
    cases = [
        (lambda: loader(30), {}),
        (lambda: loader(30, drop_last=True), {}),
        (lambda: loader(30, shuffle=True), {}),
        (lambda: loader(30, sampler=list(range(30))[::-2]), {}),
        (lambda: loader(30, sampler=DistributedSampler(Samples(30), seed=3)), {}),
        (lambda: [loader(6), loader(33)], {}),
        (lambda: CombinedLoader([loader(9), loader(30)], "max_size_cycle"), {}),
        (lambda: loader(60), {"limit_val_batches": 2}),
        (lambda: loader(60), {"limit_val_batches": 0.5}),
    ]

    def check():
        for data, options in cases:
            strategies = dp.DistPlugStrategy(eval_batches=" Global"), "ddp"
            ours, stock = (evaluate(data, module=Noting, strategy=each, **options)["batches"] for each in strategies)
            assert ours == stock != []

    run_ranks(3, check)


def test_any_loader_gives_one_devices_numbers_in_the_global_layout():
    kinds = [kind for name, kind in KINDS.items() if "drop_last" not in name]
    cases = [partial(kind, count, size) for kind in kinds for count, size in ((2, 4), (29, 4))]
    results = run_ranks(
        3, lambda: [evaluate(case, strategy=dp.DistPlugStrategy(eval_batches="global")) for case in cases]
    )
    for case, runs in zip(cases, zip(*results, strict=True), strict=True):
        oracle = evaluate(case)
        assert sorted(each for run in runs for _, batch in run["batches"] for each in batch) == sorted(
            each for _, batch in oracle["batches"] for each in batch
        )
        assert [run["metrics"] for run in runs] == [pytest.approx(oracle["metrics"], abs=1e-5, nan_ok=True)] * 3


SEEN_BY_A_GLOBAL = []


def test_starting_over_leaves_no_trace_of_the_first_try():
    class Meter:
        total = 0

    class Busy(Scorer):
        def __init__(self):
            super().__init__()
            self.register_buffer("sum", torch.zeros(()))
            self.meters, self.starts = {"ids": Meter()}, 0

        def on_validation_epoch_start(self):
            SEEN_BY_A_GLOBAL.clear()
            self.starts += 1

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.sum += batch["id"].sum()
            self.meters["ids"].total += len(batch["id"])
            SEEN_BY_A_GLOBAL.append(len(batch["id"]))

        def on_validation_batch_end(self, outputs, batch, batch_idx):
            self.all_gather(batch["id"])

        def on_validation_epoch_end(self):
            totals = {"buffer": self.sum, "meter": self.meters["ids"].total, "global": sum(SEEN_BY_A_GLOBAL)}
            self.log_dict({name: float(each) for name, each in totals.items()}, reduce_fx="sum", sync_dist=True)
            self.log("starts", float(self.starts))

    runs = compare(3, lambda: loader(29), module=Busy, order=sorted, enable_progress_bar=True)
    assert runs[1]["batches"][0] == (0, [1, 4, 7, 10])


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_a_fit_finds_out_in_time_or_warns_once(sanity_steps):
    class Late(Regressor):
        def on_validation_epoch_start(self):
            self.first = None

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch)
            self.first = self.first or batch["id"].tolist()
            if batch_idx == 1:
                self.all_gather(batch["id"])

        def on_train_epoch_end(self):
            firsts.append(self.first)

    firsts = []

    def fit():
        with warnings_given() as warned:
            make_trainer(max_epochs=3, num_sanity_val_steps=sanity_steps).fit(Late(), loader(8), loader(16))
        return firsts, sum("eval_batches" in each for each in warned)

    whole, strided = [0, 1, 2, 3], [0, 2, 4, 6]
    assert run_ranks(2, fit)[0] == (([strided] * 3, 0) if sanity_steps else ([whole, strided, strided], 1))


def test_predict_keeps_its_order_unless_told_and_then_stands_in():
    class Talking(pl.LightningModule):
        def predict_step(self, batch):
            dist.all_reduce(torch.zeros(1))
            return batch["id"].tolist()

    def run():
        with warnings_given() as warned:
            auto = make_trainer().predict(Talking(), loader(5, 2))
        told = make_trainer(dp.DistPlugStrategy(eval_batches="global")).predict(Talking(), loader(5, 2))
        return auto, told, ["eval_batches" in each for each in warned]

    assert run_ranks(2, run) == [([[0, 1], [2, 3]], [[0, 2], [4]], [True]), ([[4]], [[1, 3]], [])]


def test_gathered_outputs_leave_out_a_stand_in_step():
    class Raw(pl.LightningModule):
        def validation_step(self, batch):
            ids = batch.pop("id")
            dist.all_reduce(ids.clone())
            return ids

    def run():
        outputs = dp.GatherOutputs()
        make_trainer(callbacks=[outputs]).validate(Raw(), loader(13, 2), verbose=False)
        return outputs.outputs[0].tolist()

    assert run_ranks(3, run) == [list(range(13))] * 3
