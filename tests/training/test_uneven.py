"""Ranks with different numbers of batches, and steps that return `None`."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lightning_distplug as dp
from lightning_distplug.demos.moco import MoCo
from lightning_distplug.optimizations import Recompute
from tests.hardware import exhaustive_on, only
from tests.ranks import RankFailure, run_ranks
from tests.training.support import (
    OWN_DATA,
    ROWS,
    Manual,
    Model,
    by_hand,
    info_lines,
    loss_of,
    make_net,
    make_trainer,
    own_loader,
    shards,
    steps_of,
    weights,
)


def drawn_cases():
    draw = random.Random(0)
    for _ in range(6):
        sizes = [draw.choice([0, 3, 8, 13, 20]) for _ in range(2)] + [draw.randrange(1, 24)]
        draw.shuffle(sizes)
        yield sizes, draw.random() < 0.5, draw.randint(1, 3), draw.sample(range(sum(sizes)), min(3, sum(sizes) - 1))


@exhaustive_on("cpu")
def test_each_step_is_the_mean_over_its_batches(hardware):
    # The sizes, whether they are streams, the steps to accumulate, and the rows to skip.
    cases = [
        ([8, 12, 4], False, 1, []),
        ([0, 10, 17], True, 2, []),
        ([12, 12, 12], False, 1, [0, 16, 4, 28]),  # in the second step all skip
        ([16, 16, 16], False, 2, [4, 20, 36, 8, 24, 40]),  # all skip at a window's end, and at one's start
        *drawn_cases(),
    ]

    def check():
        for sizes, stream, accumulate, bad in cases:
            model = Model(bad=bad)
            trainer = hardware.trainer(**OWN_DATA, accumulate_grad_batches=accumulate, gradient_clip_val=0.8)
            trainer.fit(model, own_loader(sizes, stream), DataLoader(ROWS[:5]))
            assert_close(weights(model), by_hand(sizes, 2, accumulate, bad, clip=0.8), msg=str((sizes, bad)))
            steps = -(-len(steps_of(sizes)) // accumulate)
            assert model.validated_at == [steps, 2 * steps]
            assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == trainer.global_step == 2 * steps

    hardware.run(3, check, deadline=240)


def test_validation_points_and_the_epochs_line():
    def check():
        for interval, stream, points in ((0.5, False, [2, 4]), (3, False, [3]), (2, True, [2, 4])):
            model = Model(bad=[5])
            trainer = make_trainer(use_distributed_sampler=False, val_check_interval=interval, max_epochs=1)
            with info_lines() as lines:
                trainer.fit(model, own_loader([4, 16], stream), DataLoader(ROWS[:5]))
            assert model.validated_at == points
        return [line for line in lines if "uneven" in line]

    line = "Epoch 0 was uneven. By rank, stand-in steps: [3, 0]; skipped steps: [0, 1]."
    assert run_ranks(2, check) == [[line], []]


def test_other_kinds_of_step():
    class Unused(Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.spare = nn.Parameter(torch.ones(1))

    def check():
        sizes, bad = [8, 16], [1, 13]
        for model, options, precision, tolerance in (
            (Manual(), {}, "32", None),
            (Manual(bad=bad), {}, "32", None),
            (Unused(bad=bad), {"find_unused_parameters": True}, "32", None),
            (Model(bad=bad), {"static_graph": True}, "32", None),
            (Model(bad=bad), {"gradient_as_bucket_view": True}, "32", None),
            (Model(bad=bad), {}, "bf16-mixed", 0.03),
        ):
            trainer = make_trainer(dp.DistPlugStrategy(**options), precision=precision, **OWN_DATA)
            trainer.fit(model, own_loader(sizes))
            assert_close(weights(model), by_hand(sizes, bad=model.bad), atol=tolerance, rtol=tolerance)
            assert getattr(model, "spare", 1) == 1  # no weight decay without a gradient

        from lightning.pytorch.plugins import MixedPrecision

        model = Model(bad=[1, 4, 13, 20])  # all skip the second and the last step
        scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
        make_trainer(plugins=scaling, **OWN_DATA).fit(model, own_loader(sizes))
        assert_close(weights(model), by_hand(sizes, bad=model.bad), atol=0.01, rtol=0.01)

        def dropping(rows):
            return None if any(row[4] in bad for row in rows) else torch.stack(rows)

        model = Model()
        make_trainer(**OWN_DATA).fit(model, DataLoader(shards(sizes)[dist.get_rank()], 4, collate_fn=dropping))
        assert_close(weights(model), by_hand(sizes, bad=bad))

    run_ranks(2, check, deadline=240)


def test_sparse_gradients_and_a_caught_error():
    class Lookup(Model):
        def __init__(self):
            super().__init__()
            self.net = nn.Embedding(16, 1, sparse=True, _weight=torch.zeros(16, 1))

        def training_step(self, batch):
            try:
                loss = self.net(batch[:, 4].long()).sum()
                if 9 in batch[:, 4]:
                    raise torch.OutOfMemoryError
            except torch.OutOfMemoryError:
                return None
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    def fit():
        model = Lookup()
        make_trainer(use_distributed_sampler=False, max_epochs=1).fit(model, own_loader([8, 8]))
        return model.net.weight.flatten().tolist()

    assert run_ranks(2, fit) == [[-1] * 4 + [-0.5] * 4 + [0] * 4 + [-0.5] * 4] * 2


TOLERANCES = {"recompute": None, "compile": None, "sharding": None, "fp16_allreduce": 0.001, "bf16_allreduce": 0.01}


@pytest.mark.parametrize("name", [*TOLERANCES, "powersgd", "dgc", "localsgd", "lars", "lamb"])
def test_each_optimisation_keeps_the_ranks_together(name):
    from lightning_distplug import optimizations

    class WithAdam(Model):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit():
        chosen = {"powersgd": optimizations.PowerSGD(start_step=2), "recompute": optimizations.Recompute("net")}
        chosen["compile"] = optimizations.Compile(backend="aot_eager")
        model = (WithAdam if name == "lamb" else Model)(bad=[1, 4, 13])
        trainer = make_trainer(dp.DistPlugStrategy(optimizations=[chosen.get(name, name)]), **OWN_DATA)
        trainer.fit(model, own_loader([8, 16]))
        return weights(model), trainer.global_step

    (first, steps), second = run_ranks(2, fit)
    assert_close((first, steps), second, atol=0, rtol=0)
    assert steps == 8
    assert not torch.equal(first["0.weight"], make_net()[0].weight)
    if name in TOLERANCES:
        tolerance = TOLERANCES[name]
        assert_close(first, by_hand([8, 16], bad=[1, 4, 13]), atol=tolerance, rtol=tolerance)


@only("sim", "cuda")
def test_synced_statistics_have_only_real_rows(hardware):
    class SkipsLate(Model):
        def training_step(self, batch):
            loss = loss_of(self.net, batch)
            return None if self.is_bad(batch) else loss

    def whole_step(net, batches):
        return loss_of(net, torch.cat(batches))

    def check():
        sizes = [4, 12, 16]
        for model in (
            Model(nn.BatchNorm1d(4)),
            Model(nn.BatchNorm1d(4), bad=[9]),
            SkipsLate(nn.BatchNorm1d(4), bad=[9]),
        ):
            hardware.trainer(sync_batchnorm=True, **OWN_DATA).fit(model, own_loader(sizes))
            ours, oracle = (
                weights(model),
                by_hand(sizes, bad=model.bad, net=make_net(nn.BatchNorm1d(4)), loss=whole_step),
            )
            if isinstance(model, SkipsLate):  # the running statistics have seen the batch by then
                ours, oracle = ({name: each[name] for name in each if "running" not in name} for each in (ours, oracle))
            assert_close(ours, oracle, atol=1e-4, rtol=1e-4)

    hardware.run(3, check, deadline=240)


class Around(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.norm = how, nn.BatchNorm1d(4)

    def forward(self, rows):
        if self.how == "16 bits":
            return self.norm(rows.bfloat16()).float()
        return self.norm(rows) if self.how is None else checkpoint(self.norm, rows, use_reentrant=self.how)


@only("sim", "cuda")
def test_synced_statistics_beside_a_stand_in_in_16_bits_and_when_recomputed(hardware):
    def check():
        sizes, recompute = [4, 12], dp.DistPlugStrategy(optimizations=[Recompute("net.1")])
        oracle = by_hand(sizes, net=make_net(Around(None)), loss=lambda net, step: loss_of(net, torch.cat(step)))
        for how, strategy in [("16 bits", "distplug"), (True, "distplug"), (False, "distplug"), (None, recompute)]:
            hardware.trainer(strategy, sync_batchnorm=True, **OWN_DATA).fit(
                model := Model(Around(how)), own_loader(sizes)
            )
            for name, _ in model.net.named_parameters():
                assert_close(weights(model)[name], oracle[name], atol=0.02 if how == "16 bits" else 1e-4, rtol=0)

    hardware.run(2, check)


def test_the_users_own_collectives_find_every_rank(hardware):
    class Talker(Model):
        def training_step(self, batch):
            if self.is_bad(batch):
                return None
            parts = [torch.empty_like(batch) for _ in range(2)]
            dist.all_gather(parts, batch)  # a stand-in has the shape of this step's batches
            assert self.all_gather(batch).shape == (2, *batch.shape)
            self.log("rows", float(len(batch)), sync_dist=True)
            return loss_of(self.net, batch)

    class Contrastive(Model):
        def training_step(self, batch):
            outputs = self.net(batch[:, :3])
            everyones = dp.gather(outputs[:0] if dp.is_stand_in(self.trainer) else outputs, sync_grads=True)
            return None if self.is_bad(batch) else everyones.logsumexp(0).sum()

    def whole_step(net, batches):
        return net(torch.cat(batches)[:, :3]).logsumexp(0).sum()

    def check():
        for sizes, bad in (([4, 14], []), ([12, 12], [5])):
            model = Talker(bad=bad)
            hardware.trainer(**OWN_DATA).fit(model, own_loader(sizes))
            assert_close(weights(model), by_hand(sizes, bad=bad))
        model = Contrastive()
        hardware.trainer(**OWN_DATA).fit(model, own_loader([4, 14]))
        assert_close(weights(model), by_hand([4, 14], loss=whole_step))

    hardware.run(2, check, deadline=240)


def test_a_skip_between_collectives_is_an_error():
    class Halfway(Model):
        def training_step(self, batch):
            dist.barrier()
            if self.is_bad(batch):
                return None
            dist.barrier()
            return loss_of(self.net, batch)

    def fit():
        make_trainer(**OWN_DATA).fit(Halfway(bad=[5]), own_loader([8, 8]))

    with pytest.raises(AssertionError, match="returned None on rank 0 without making collectives"):
        run_ranks(2, fit)


def test_moco_queues_each_key_once_and_a_rank_0_without_data_has_real_statistics():
    def check():
        torch.manual_seed(0)
        model = MoCo(nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4)), width=4, queue_size=40)
        before = model.queue.clone()
        views = [(row, row) for row in shards([4, 12])[dist.get_rank()]]
        trainer = make_trainer(callbacks=dp.BatchShuffle("encoder_k"), use_distributed_sampler=False, max_epochs=1)
        trainer.fit(model, DataLoader(views, 4))
        assert_close(model.queue[16:], before[:24])
        assert_close(F.normalize(model.queue), model.queue)

        model = Model(nn.BatchNorm1d(4))
        make_trainer(**OWN_DATA).fit(model, own_loader([0, 12]))
        assert_close(weights(model), by_hand([0, 12], net=make_net(nn.BatchNorm1d(4))))

    run_ranks(2, check)


def test_a_manual_step_that_one_rank_skips_whatever_its_batch_raises_and_does_not_hang():
    class SkipsOnRankZero(Manual):
        def is_bad(self, batch):
            return self.global_rank == 0

    def fit():
        make_trainer(**OWN_DATA).fit(SkipsOnRankZero(), own_loader([8, 8]))

    with pytest.raises(RankFailure, match="Decide a skip from the batch alone"):
        run_ranks(2, fit, deadline=40)
