"""Every sample that one device sees is seen once."""

import itertools
import random
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

import lightning_distplug as dp
from lightning_distplug.data.plan import even_runs, split_for
from tests.evaluation.loaders import KINDS, Buckets, own_distributed
from tests.evaluation.scoring import (
    Samples,
    Scorer,
    Stream,
    assert_exact,
    compare,
    evaluate,
    loader,
    make_trainer,
    seen,
)
from tests.marks import exhaustive
from tests.ranks import run_ranks


@pytest.mark.parametrize(
    ("world_size", "layout"), [(1, "auto"), (2, "auto"), (3, "auto"), exhaustive(4, "auto"), (1, "whole"), (3, "whole")]
)
def test_any_loader_gives_one_devices_numbers(world_size, layout):
    draw = random.Random(world_size)
    cases = [
        (partial(kind, draw.choice([1, 2, 3, 7, 12, 29]), draw.choice([1, 2, 5, 32])), stage)
        for kind in KINDS.values()
        for stage in ("validate", draw.choice(["test", "predict"]))
    ]
    results = run_ranks(
        world_size, lambda: [evaluate(*case, strategy=dp.DistPlugStrategy(eval_batches=layout)) for case in cases]
    )
    for case, runs in zip(cases, zip(*results, strict=True), strict=True):
        oracle = evaluate(*case)
        assert_exact(runs, oracle)
        if layout == "whole" and len(oracle["batches"]) >= world_size:
            assert [batch for run in runs for batch in run["batches"]] == oracle["batches"]
        if case[0].keywords.get("drop_last") and case[1] != "predict":
            assert all(len(ids) == case[0].args[1] for run in runs for _, ids in run["batches"])
        elif layout == "whole" or len(seen([oracle])) >= world_size:
            assert sum(bool(run["batches"]) for run in runs) == min(world_size, len(seen([oracle])))


@given(st.lists(st.integers(1, 9), max_size=9), st.integers(1, 12))
def test_splitting_keeps_the_order_and_idles_no_rank_needlessly(sizes, ranks):
    ids = itertools.count()
    batches = [[next(ids) for _ in range(size)] for size in sizes]
    runs = even_runs(split_for(batches, ranks), ranks)
    assert [number for run in runs for batch in run for number in batch] == list(range(sum(sizes)))
    assert all(batch for run in runs for batch in run)
    assert sum(map(bool, runs)) == min(ranks, sum(sizes))


def test_several_loaders_of_different_lengths():
    compare(3, lambda: [loader(1), loader(29), loader(2)])
    compare(3, lambda: {"none": loader(0), "some": loader(7)}, "test")
    compare(3, lambda: [loader(2), DataLoader(Stream(0, 9, 2), 2), loader(13)], "predict")


def test_workers():
    compare(2, lambda: loader(11, num_workers=2, persistent_workers=True, shuffle=True))


def test_predict_drops_nothing_and_takes_a_loader_from_a_hook():
    class Hooked(Scorer):
        def predict_dataloader(self):
            return DataLoader(Samples(10), 4, drop_last=True)

    assert len(seen(run_ranks(3, evaluate, lambda: None, "predict", Hooked))) == 10
    assert len(seen(compare(3, lambda: loader(10, drop_last=True), "predict"))) == 10


@pytest.mark.parametrize("stage", ["validate", "predict"])
def test_an_own_distributed_sampler_is_ignored_whatever_the_flag_says(stage):
    compare(3, lambda: [own_distributed(10, 2), own_distributed(7, 2, True)], stage, use_distributed_sampler=False)


@pytest.mark.parametrize("sizes", [(9, 0, 4), (0, 1, 13)])
def test_streams(sizes):
    compare(3, lambda: [DataLoader(Stream(*sizes), 2), DataLoader(Stream(*reversed(sizes)), 3)])


def test_own_shares_are_left_as_they_are():
    def loaders():
        return DataLoader(list(Stream(0, 9, 2)), 2)

    runs = compare(3, loaders, use_distributed_sampler=False)
    assert [len(run["batches"]) for run in runs] == [0, 5, 1]
    with pytest.raises(AssertionError, match=r"(?s)\[0 samples\] on rank 0 but.*use_distributed_sampler=False"):
        run_ranks(3, evaluate, loaders)


def test_loaders_that_do_not_batch():
    class Batches(Samples):
        def __getitem__(self, indices):
            return torch.utils.data.default_collate([Samples.__getitem__(self, index) for index in indices])

    def loaders():
        by_lists = DataLoader(Batches(5), None, sampler=BatchSampler(SequentialSampler(range(5)), 8, False))
        return [DataLoader(list(loader(13)), batch_size=None), by_lists]

    compare(3, loaders)


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
def test_combined_loaders_stay_aligned(mode):
    class Paired(Scorer):
        def validation_step(self, batch, batch_idx):
            ids = [[] if each is None else each["id"].tolist() for each in batch]
            self.batches.append((0, [str(ids)]))
            self.log("samples", float(sum(map(len, ids))), reduce_fx="sum", sync_dist=True)

    compare(3, lambda: CombinedLoader([loader(7), loader(17)], mode), module=Paired)


def test_a_combined_loader_can_be_used_twice():
    def twice():
        combined = CombinedLoader([loader(7), loader(9)], "sequential")
        return [evaluate(lambda: combined) for _ in range(2)][1]

    assert_exact(run_ranks(2, twice), twice())


def test_a_fraction_is_of_the_whole_and_a_count_is_for_each_rank():
    compare(3, lambda: loader(40), limit_val_batches=0.25)
    for options, count in [({"limit_val_batches": 2}, 2), ({"fast_dev_run": True}, 1)]:
        runs = run_ranks(3, evaluate, lambda: loader(40), **options)
        assert [len(run["batches"]) for run in runs] == [count] * 3
        assert_exact(runs, evaluate(lambda: loader(40), limit_val_batches=3 * count))
    endless = run_ranks(2, evaluate, lambda: loader(99, sampler=itertools.count()), limit_val_batches=2)
    assert_exact(endless, evaluate(lambda: loader(16)))


def test_prediction_writers_get_their_samples_indices():
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            assert prediction.tolist() == indices

        def write_on_epoch_end(self, trainer, module, predictions, indices):
            assert [[batch.tolist() for batch in each] for each in predictions] == indices
            module.batches = [(index, batch) for index, each in enumerate(indices) for batch in each]

    def loaders():
        return [loader(2), DataLoader(Samples(11), batch_sampler=Buckets(11, 4))]

    compare(3, loaders, "predict", callbacks=[Writer("batch_and_epoch"), dp.GatherOutputs()])


def test_a_loader_that_ignores_its_sampler_is_refused():
    class Preloaded(DataLoader):
        def __iter__(self):
            return iter(loader(8))

    def check():
        with pytest.raises(ValueError, match="Preloaded does not draw from its `batch_sampler`"):
            evaluate(lambda: Preloaded(Samples(8), 4))

    run_ranks(2, check)


def test_exact_eval_false_is_stock_ddp():
    class Plain(Scorer):
        def validation_step(self, batch):
            self.batches.append((0, batch["id"].tolist()))
            self.log("mean", batch["score"].mean(), sync_dist=True)

    def both():
        strategies = dp.DistPlugStrategy(exact_eval=False), "ddp"
        return [evaluate(lambda: loader(29), module=Plain, strategy=strategy) for strategy in strategies]

    ours, stock = zip(*run_ranks(3, both), strict=True)
    assert ours == stock
    assert len(seen(ours)) == 30


def test_nothing_stays_replaced_after_a_run_or_an_exception():
    class Failing(Scorer):
        def test_step(self, *_):
            raise KeyError("on purpose")

    def check():
        def snapshot():
            classes = dist.ProcessGroup, torchmetrics.Metric, pl.LightningModule
            return [dict(vars(each)) for each in classes], type(trainer.test_loop), type(trainer.validate_loop)

        trainer = make_trainer()
        before = snapshot()
        trainer.validate(Scorer(), loader(5), verbose=False)
        with pytest.raises(KeyError):
            trainer.test(Failing(), loader(5))
        assert snapshot() == before

    run_ranks(2, check)
