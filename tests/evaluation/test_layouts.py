"""`eval_batches`: which batches each rank gets."""

import itertools
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DistributedSampler

import lightning_distplug as dp
from lightning_distplug.data.plan import as_stock, equal_end, has_unequal_last_step, strided
from lightning_distplug.evaluation.last_batches import SeenCalls, cut_last_batches
from tests.evaluation.loaders import KINDS
from tests.evaluation.scoring import Samples, evaluate, loader, make_trainer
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


def raw_all_gather(own):
    dist.all_gather([torch.empty_like(own) for _ in range(dist.get_world_size())], own)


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


@given(st.integers(0, 60), st.integers(1, 5), st.integers(1, 7))
def test_the_default_layout_is_stocks_less_the_padding(count, ranks, size):
    for rank, own in enumerate(as_stock(range(count), ranks, size)):
        real = list(DistributedSampler(range(count), ranks, rank, shuffle=False))[: len(range(rank, count, ranks))]
        assert list(map(list, own)) == list(BatchSampler(real, size, False))
    full = [batch for own in as_stock(range(count - count % size), ranks, size, only_full=True) for batch in own]
    assert sorted(itertools.chain(*full)) == list(range(count - count % size))
    assert all(len(batch) == size for batch in full)


@settings(max_examples=500)
@given(st.integers(1, 90), st.integers(2, 9), st.integers(1, 7))
def test_an_equal_end_has_equal_sizes_and_no_needless_batch_of_one(count, ranks, size):
    shares = as_stock(range(count), ranks, size)
    if not has_unequal_last_step(shares):
        assert count % ranks == 0 or len(shares[0][-1]) == 1
        return
    ends, last = equal_end(shares, size), len(shares[0]) - 1
    left = sorted(sample for own in shares for batch in own[last:] for sample in batch)
    assert sorted(sample for own in ends for batch in own for sample in batch) == left
    for step in itertools.zip_longest(*ends):
        sizes = [len(batch or ()) for batch in step]
        assert sizes == sorted(sizes, reverse=True) and len(set(sizes) - {0}) == 1 and sizes[0] <= size
    is_needed = len(left) == 1 or size == 1 or (size == 2 and len(left) % 2)
    if last == 0 and count >= ranks:
        assert all(ends)
        is_needed |= count <= 2 * ranks + 1
    assert is_needed or all(len(batch) > 1 for own in ends for batch in own)


@settings(max_examples=500)
@given(st.integers(1, 90), st.integers(2, 6), st.integers(1, 9), st.sampled_from(["nothing", "all-reduce", "gather"]))
def test_stand_ins_repeat_no_more_than_stocks_padding(count, ranks, size, call):
    seen = SeenCalls(gather=call == "gather", need_every_rank=call != "nothing")
    shares, other_ends = cut_last_batches(as_stock(range(count), ranks, size), SeenCalls(), True, size)
    shares = [
        [*own[: end.first_step], *end.batches] if end and seen.call_for(end) else own
        for own, end in zip(shares, other_ends, strict=True)
    ]
    samples = [[sample for batch in own for sample in batch] for own in shares]
    in_turn = [each for turn in itertools.zip_longest(*samples) for each in turn if each is not None]
    assert in_turn == list(range(count))
    steps = [[len(batch or ()) for batch in step] for step in itertools.zip_longest(*shares)]
    assert all(0 < max(sizes) <= size for sizes in steps)
    if seen.need_every_rank:
        assert sum(sizes[0] * sizes.count(0) for sizes in steps) <= -count % ranks
    if seen.gather:
        assert all(len(set(sizes) - {0}) == 1 for sizes in steps)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_last_step_is_cut_evenly_only_if_earlier_ones_gathered(workers):
    class Gathering(Noting):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            super().validation_step(batch, batch_idx)
            assert batch_idx < self.trainer.num_val_batches[dataloader_idx] or dp.is_stand_in(self.trainer)
            if dataloader_idx == 1:
                raw_all_gather(batch["id"])
            return batch["id"]

    def run():
        outputs, data = dp.GatherOutputs(), [loader(count, num_workers=workers) for count in (11, 15, 7)]
        batches = evaluate(lambda: data, module=Gathering, callbacks=[outputs])["batches"]
        assert [each.tolist() for each in outputs.outputs] == [list(range(count)) for count in (11, 15, 7)]
        return batches

    assert run_ranks(2, run) == [
        [[0, 2, 4, 6], [8, 10], [0, 2, 4, 6], [8, 10, 12], [14], [0, 2], [4, 5, 6]],
        [[1, 3, 5, 7], [9], [1, 3, 5, 7], [9, 11, 13], [14], [1, 3]],  # it stands in on 14
    ]


def test_predict_stands_in_for_a_raw_call():
    class Talking(pl.LightningModule):
        def predict_step(self, batch):
            dist.all_reduce(torch.zeros(1))
            return batch["id"].tolist()

    def run():
        layouts = "auto", "global", "whole"
        return [
            make_trainer(dp.DistPlugStrategy(eval_batches=each)).predict(Talking(), loader(5, 2)) for each in layouts
        ]

    assert run_ranks(2, run) == [[[[0, 2], [4]], [[0, 2], [4]], [[0, 1], [2, 3]]], [[[1, 3]], [[1, 3]], [[4]]]]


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
