"""Collectives in users' steps and hooks work, or raise on every rank."""

import warnings
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import lightning_distplug as dp
from lightning_distplug.collectives.channel import Channel
from tests.evaluation.scoring import Scorer, Stream, compare, evaluate, loader, make_trainer
from tests.ranks import run_ranks


def in_steps(function, data, stage="validate", layout="whole"):
    """Return what `function(module, ids)` gives in each of this rank's steps."""
    results = []

    class Calling(pl.LightningModule):
        def validation_step(self, batch):
            results.append(function(self, batch["id"]))

        predict_step = validation_step

    getattr(make_trainer(dp.DistPlugStrategy(eval_batches=layout)), stage)(Calling(), data)
    return results


@pytest.mark.parametrize("stage", ["validate", "predict"])
def test_all_gather_in_a_step(stage):
    def gathered(module, ids):
        result = module.all_gather({"ids": ids, "rank": module.global_rank, "text": "kept"})
        return tuple(result["ids"].shape), result["ids"].flatten().tolist(), result["rank"].tolist(), result["text"]

    even = (3, 2), [0, 1, 6, 7, 10, 11], [0, 1, 2], "kept"
    uneven = (1, 5), [2, 3, 8, 9, 12], [0, 1, 2], "kept"
    alone = (1, 2), [4, 5], [0], "kept"
    standing_in = (3, 2), [4, 5] * 3, [0, 1, 2], "kept"
    results = run_ranks(3, in_steps, gathered, loader(13, 2), stage)
    assert results == [[even, uneven, alone], [even, uneven, standing_in], [even, uneven, standing_in]]


@pytest.mark.parametrize("count", [1, 2, 12, 29])
def test_all_gather_at_the_epochs_end(count):
    class Gathering(Scorer):
        def on_validation_epoch_end(self):
            parts = [torch.tensor(ids)[:, None].repeat(1, 2) for _, ids in self.batches]
            rows = self.all_gather(torch.cat(parts) if parts else torch.tensor([]))
            if self.trainer.world_size > 1:
                assert rows.shape == ((3, 4, 2) if count == 12 else (1, count, 2))
            self.log("each once", float(sorted(rows.flatten(0, -2)[:, 0].tolist()) == list(range(count))))
            by_step = self.all_gather([{"rows": part} for part in parts])
            self.log("total", float(sum(step["rows"].sum() for step in by_step)))

    compare(3, lambda: loader(count), module=Gathering)


def test_values_logged_from_gathered_steps():
    class Gathering(Scorer):
        def validation_step(self, batch):
            scores = self.all_gather(batch["score"]).flatten()
            self.log("count", float(len(scores)), reduce_fx="sum")
            self.log("mean", scores.mean(), sync_dist=True)

    compare(3, lambda: loader(29), module=Gathering)


def test_rows_kept_from_gathered_steps_give_the_right_number_or_a_warning():
    class Keeping(Scorer):
        def validation_step(self, batch):
            self.batches.append((0, self.all_gather(batch["id"]).flatten().tolist()))

        def on_validation_epoch_end(self):
            rows = float(sum(len(ids) for _, ids in self.batches))
            self.log_dict({"rows": rows})
            self.log("merged", rows, sync_dist=True)

    def run():
        with warnings.catch_warnings(record=True) as caught:
            rows = evaluate(lambda: loader(11), module=Keeping)["metrics"]["rows"]
        return rows, any("'merged'" in str(each.message) and "may hold repeats" in str(each.message) for each in caught)

    assert run_ranks(2, run) == [(11, True), (11, False)]


def test_all_gather_carries_gradients_and_is_stock_in_training_steps():
    class Training(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def training_step(self, batch):
            return self.all_gather(self.layer(batch["score"][:, None]), sync_grads=True).square().sum()

        def on_train_epoch_end(self):
            rows = torch.ones(self.global_rank + 1, requires_grad=True)
            self.all_gather(rows, sync_grads=True).sum().backward()
            assert rows.grad.tolist() == [2.0] * (self.global_rank + 1)

    def weight(strategy):
        torch.manual_seed(0)
        model = Training()
        if strategy == "ddp":
            model.on_train_epoch_end = lambda: None
        make_trainer(strategy, max_epochs=1).fit(model, loader(16))
        return model.layer.weight.item()

    ours, stock = run_ranks(2, lambda: (weight("distplug"), weight("ddp")))[0]
    assert ours == stock


def test_our_collectives_and_the_strategys_run_among_the_ranks_with_that_step():
    def calls(module, ids):
        strategy, rank = module.trainer.strategy, module.global_rank
        strategy.barrier()
        assert dp.unshuffle(*dp.shuffle(ids)).tolist() == ids.tolist()
        assert strategy.reduce_boolean_decision(True)
        mean = strategy.reduce(torch.tensor(float(rank))).item()
        return dp.gather([dist.get_rank()]), mean, strategy.broadcast(rank, src=2)

    three, two = ([0, 1, 2], 1.0, 2), ([1, 2], 1.5, 2)
    standing_in = [1, 2], 0.0, 0  # it gets the gather's result, and makes the other calls alone
    assert run_ranks(3, in_steps, calls, DataLoader(Stream(1, 2, 2))) == [
        [three, standing_in],
        [three, two],
        [three, two],
    ]


def all_reduce(module, ids):
    total = ids.sum()
    dist.all_reduce(total)
    return total.item()


def raw_all_gather(module, ids):
    parts = [torch.empty_like(ids) for _ in range(module.trainer.world_size)]
    dist.all_gather(parts, ids)
    return torch.cat(parts).tolist()


def test_raw_calls_work_when_every_rank_makes_them_alike():
    def calls(module, ids):
        names = [None, None]
        dist.barrier()
        dist.all_gather_object(names, "x" * module.global_rank)
        return all_reduce(module, ids), raw_all_gather(module, ids), names

    assert run_ranks(2, in_steps, calls, loader(4, 2)) == [[(6, [0, 1, 2, 3], ["", "x"])]] * 2


@pytest.mark.parametrize(
    ("call", "count", "message"),
    [
        (lambda module, ids: module.global_rank or all_reduce(module, ids), 16, "allreduce .* not on ranks 1-2"),
        (raw_all_gather, 11, r"\(4,\) int64 on ranks 0-1 but .*\(3,\) int64 on rank 2.*eval_batches.*exact_eval=False"),
        (lambda module, ids: dist.send(ids, (module.global_rank + 1) % 3), 13, "send .*exact_eval=False"),
        (lambda module, ids: module.trainer.strategy.broadcast(1, src=2), 16, "rank 2 has no such"),
        (lambda module, ids: module.all_gather(torch.ones(1, ids.max())), 2, r"all_gather: data is of shape"),
    ],
)
def test_a_call_that_cannot_work_raises_on_every_rank(call, count, message):
    def check():
        with pytest.raises(dp.CollectiveError, match=message):
            in_steps(call, loader(count))
        assert dp.gather([1]) == [1, 1, 1]

    run_ranks(3, check)


def test_computing_a_metric_on_one_rank_raises_on_every_rank():
    class OneRank(Scorer):
        def on_validation_epoch_end(self):
            if self.trainer.is_global_zero:
                self.auroc[0].compute()

    def check():
        with pytest.raises(dp.CollectiveError, match="on rank 0 but not on rank 1, whose data it needs"):
            evaluate(lambda: loader(8), module=OneRank)

    run_ranks(2, check)


def make_parts(rank):
    whole = torch.arange(40_000.0).view(200, 200) + rank
    return {
        "scalar": whole[0, 0],
        "strided": whole[:3, ::50].T,
        "bfloat16": whole[0, :5].bfloat16(),
        "bool": whole[0, :5] % 2 == 0,
        "conjugate": (whole[0, :2] * 1j).conj(),
        "parameter": torch.nn.Parameter(whole[0, :2]),
        "no rows": whole[:0],
        "large": whole,
    }


def test_all_gather_in_a_step_stacks_any_tensor_and_takes_one_round_for_a_small_one():
    def gathered(module, _):
        results = {}
        for name, part in make_parts(module.global_rank).items():
            with mock.patch.object(Channel, "swap", autospec=True, side_effect=Channel.swap) as swap:
                results[name] = module.all_gather(part), swap.call_count
        return results

    for (results,) in run_ranks(3, in_steps, gathered, loader(6, 2)):
        for name, (result, rounds) in results.items():
            expected = torch.stack([make_parts(rank)[name] for rank in range(3)]).detach()
            assert (type(result), result.dtype, result.requires_grad) == (torch.Tensor, expected.dtype, False)
            assert torch.equal(result, expected)
            assert rounds == (2 if name in ("no rows", "large") else 1)


@pytest.mark.parametrize(
    ("on_rank_1", "message"),
    [
        (lambda module: module.all_gather(torch.ones(2, dtype=torch.int32)), "float32 on rank 0 but int32 on rank 1"),
        (lambda module: module.all_gather(torch.ones(2).to_sparse()), "on rank 1, data is a sparse"),
        (lambda module: module.all_gather({"a": torch.ones(2)}), "missing on rank 1"),
        (lambda module: dp.gather(torch.ones(2)), "all_gather on rank 0 but gather on rank 1"),
    ],
)
def test_all_gather_in_a_step_raises_on_every_rank_if_they_disagree(on_rank_1, message):
    def disagree(module, _):
        with pytest.raises(dp.CollectiveError, match=message):
            on_rank_1(module) if module.global_rank else module.all_gather(torch.ones(2))
        return module.all_gather(torch.tensor(module.global_rank)).tolist()

    assert run_ranks(2, in_steps, disagree, loader(4, 2)) == [[[0, 1]]] * 2
