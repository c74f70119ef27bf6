"""The hook and the techniques that replace the all-reduce, in the set-ups where torch's own go wrong."""

from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from lightning_distplug.optimizations import DGC, LocalSGD, Optimization, PowerSGD, Reducer
from tests.hardware import only
from tests.optimizations import references
from tests.optimizations.support import (
    BATCHES,
    Model,
    assert_ranks_agree,
    assert_same,
    batch_for,
    blocks,
    caught_warnings,
    distance,
    fit,
    stock_fit,
    trainer_for,
    weights,
)
from tests.ranks import run_ranks

COMPRESSORS = [PowerSGD(rank=2), DGC(0.9, warmup_steps=0)]
REDUCERS = [*COMPRESSORS, LocalSGD(period=2)]


def test_the_users_hook_runs_on_cpu_and_a_cast_wraps_it():
    def hook(seen, bucket):
        seen.append(bucket.buffer().dtype)
        return default_hooks.allreduce_hook(None, bucket)

    def work():
        for names, wrapper, dtype in [
            ([], None, torch.float64),
            ([], default_hooks.fp16_compress_wrapper, torch.float16),
            (["fp16_allreduce"], None, torch.float16),
            (["bf16_allreduce"], None, torch.bfloat16),
        ]:
            seen = []
            end = fit(Model(), names, {"ddp_comm_hook": hook, "ddp_comm_state": seen, "ddp_comm_wrapper": wrapper})
            assert seen == [dtype] * BATCHES
            assert_same(end, references.train(2, BATCHES, references.cast(dtype)))
        end = fit(Model(), [], {"ddp_comm_hook": default_hooks.bf16_compress_hook})
        assert_same(end, references.train(2, BATCHES, references.cast(torch.bfloat16)))

    run_ranks(2, work)


def test_buckets_and_a_static_graph_do_not_change_the_result():
    def work():
        for options in REDUCERS:
            expected = fit(Model(), [options], accumulate_grad_batches=2)
            for strategy in ({"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True}, {"static_graph": True}):
                assert_same(fit(Model(), [options], strategy, accumulate_grad_batches=2), expected)

    run_ranks(2, work)


def test_accumulation_equals_one_large_batch():
    class Doubled(Model):
        def training_step(self, batch, batch_idx):
            return sum(self.loss(self.global_rank, 2 * batch_idx + half) for half in (0, 1)) / 2

    def work():
        for options in REDUCERS:
            assert_same(fit(Model(), [options], accumulate_grad_batches=2), fit(Doubled(), [options], max_steps=3))
        accumulated = fit(Model(), [], {"static_graph": True}, accumulate_grad_batches=2)
        assert_same(accumulated, stock_fit(Doubled(), max_steps=3))

    run_ranks(2, work)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.rarely, self.never = (nn.Sequential(nn.Linear(12, 12), nn.Linear(12, 3)) for _ in range(3))
        self.calls = 0

    def forward(self, inputs):
        self.calls += 1
        return self.always(inputs) + (self.rarely(inputs) if (self.calls, dist.get_rank()) in [(2, 1), (5, 0)] else 0)


def test_parameters_that_some_or_all_ranks_leave_unused():
    def work():
        start = weights(Model(Branching))
        for options in REDUCERS:
            model = Model(Branching)
            end = fit(model, [options], {"find_unused_parameters": True})
            assert_ranks_agree(model)
            assert [key for key in end if torch.equal(end[key], start[key])] == [key for key in end if "never" in key]

    run_ranks(2, work)


def test_convolutions_in_channels_last_and_half_precision_weights():
    def convolution():
        return nn.Sequential(nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 16, 2), nn.Flatten(), nn.Linear(16, 3))

    def work():
        for options in REDUCERS:
            model = Model(convolution)
            model.net.to(memory_format=torch.channels_last)
            assert_same(fit(model, [options]), fit(Model(convolution), [options]))
            model = Model(dtype=torch.bfloat16)
            end = fit(model, [options], precision="bf16-true")
            assert_ranks_agree(model)
            assert distance(end, fit(Model(), [options])) < distance(end, weights(Model())) / 2

    run_ranks(2, work)


@only("cpu", "cuda")  # the simulated device has no sparse tensors
def test_sparse_gradients_are_averaged_with_dense_messages_or_refused(hardware):
    class Lookup(Model):
        def loss(self, rank, number):
            return self.net(torch.tensor([rank, number, *[7] * rank], device=self.device)).square().mean()

    def build():
        return Lookup(lambda: nn.Embedding(20, 20, sparse=True), lambda p: torch.optim.SGD(p, lr=0.1))

    def as_on_nccl(tensor, *args, real=dist.all_reduce, **kwargs):
        assert not tensor.is_sparse
        return real(tensor, *args, **kwargs)

    def work():
        for options in (PowerSGD(), "fp16_allreduce", LocalSGD(period=1), LocalSGD(period=1, start_step=3)):
            with mock.patch.object(dist, "all_reduce", as_on_nccl):
                assert_same(fit(build(), [options], on=hardware), expected)
        for name in ("dgc", "lars"):
            with pytest.raises(TypeError, match="sparse=False"):
                fit(build(), [name, "fp16_allreduce"], on=hardware)

    expected = run_ranks(2, lambda: stock_fit(build()))[0]
    hardware.run(2, work)


def test_a_users_reducer_takes_the_place_of_the_all_reduce(hardware):
    def work():
        class Signs(Reducer):
            steps = 0

            def after_backward(self, optimizer):
                self.exchange.average([each.sign_() for each in self.gradients(optimizer).values()])
                self.steps += 1

            def rank_state(self):
                return {"steps": self.steps}

            def load_rank_state(self, state):
                self.steps = state["steps"]

        class SignSGD(Optimization):
            name, stage = "signsgd", "gradients"

            def apply(self, fit):
                made.append(Signs(self.name, fit.exchange, start_step=2))
                fit.set_reducer(made[-1])

        def combine(step, name, weight, local):
            return references.mean(each.sign() if step >= 2 else each for each in local)

        made, trainer = [], trainer_for("signsgd", on=hardware)
        trainer.fit(Model())
        trainer.save_checkpoint("saved.ckpt")
        end = fit(Model(), "signsgd", on=hardware, ckpt_path="saved.ckpt", max_epochs=2)
        assert_same(end, references.train(2, 12, combine))
        assert made[-1].steps == 10
        with pytest.raises(ValueError, match="powersgd and signsgd both exchange gradients"):
            fit(Model(), "signsgd,powersgd", on=hardware)
        with pytest.raises(ValueError, match="signsgd and ddp_comm_hook both exchange gradients"):
            fit(Model(), "signsgd", {"ddp_comm_hook": default_hooks.allreduce_hook}, on=hardware)

    hardware.run(2, work)


def test_manual_optimization_with_mixed_precision_equals_automatic():
    class Manual(Model):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            loss = super().training_step(batch, batch_idx)
            with torch.autocast("cpu", enabled=False):
                self.manual_backward(loss)
            self.optimizers().step()

    def work():
        for options in (*REDUCERS, "lars", "sharding"):
            model = Manual(dtype=torch.float32)
            model.automatic_optimization = False
            expected = fit(Model(dtype=torch.float32), [options], precision="bf16-mixed")
            assert_same(fit(model, [options], precision="bf16-mixed"), expected, 0)

    run_ranks(2, work)


def test_powersgd_recovers_from_a_zero_gradient():
    class Late(Model):
        def loss(self, rank, number):
            # The first outputs never get a gradient, and those are where QR points when it is given zeros.
            return self.net(batch_for(rank, number)[0])[:, 4:].square().mean() * (number >= 2)

    def build():
        return Late(lambda: nn.Linear(12, 12, bias=False), lambda p: torch.optim.SGD(p, lr=0.1))

    def work():
        end, plain = fit(build(), [PowerSGD(rank=2)], max_epochs=3), stock_fit(build(), max_epochs=3)
        assert distance(end, plain) < distance(plain, weights(build())) / 2

    run_ranks(2, work)


class Scaled(MixedPrecision):
    """Loss scaling with no autocast, so that a run can be compared exactly with an unscaled one."""

    def __init__(self, device="cpu"):
        super().__init__("16-mixed", device, torch.amp.GradScaler(device, init_scale=1024, growth_interval=2))

    def autocast_context_manager(self):
        return torch.autocast("cpu", enabled=False)


def test_an_overflow_on_one_rank_skips_one_step_and_leaves_the_residuals_clean():
    class Overflowing(Model):
        def training_step(self, batch, batch_idx):
            loss = self.loss(self.global_rank, batch_idx - (batch_idx > 2))
            return loss * torch.inf if (batch_idx, self.global_rank) == (2, 1) else loss

    def work():
        for options in COMPRESSORS:
            plugin = Scaled()
            end = fit(Overflowing(dtype=torch.float32), [options], plugins=[plugin], gradient_clip_val=0.5)
            assert plugin.scaler.get_scale() == 1024 * 2 / 2 * 2
            assert_same(end, fit(Model(dtype=torch.float32), [options], max_steps=5, gradient_clip_val=0.5), 1e-6)
        model = Overflowing(dtype=torch.float32)
        with caught_warnings() as texts:
            fit(model, "localsgd", plugins=[Scaled()])
        assert_ranks_agree(model)
        assert any("loss scales drift apart" in text for text in texts) == (dist.get_rank() == 0)
        with pytest.raises(ValueError, match="fused=False"):
            fit(Model(optimizer=lambda p: torch.optim.SGD(p, fused=True)), "dgc", plugins=[Scaled()])

    run_ranks(2, work)


def test_float16_keeps_what_loss_scaling_has_saved(hardware):
    class Sloped(Model):
        def loss(self, rank, number):
            return self.slope * sum(each.sum() for each in self.parameters())

    def work():
        for slope in (4e-8, 1e5):
            for options in (PowerSGD(rank=1), DGC(0.9), LocalSGD(period=1)):
                rate = 1 if slope < 1 else 1 / slope
                model = Sloped(lambda: nn.Linear(12, 12), lambda p, rate=rate: torch.optim.SGD(p, rate), torch.float32)
                model.slope = slope
                for each in model.parameters():
                    nn.init.zeros_(each)
                plugins = [Scaled(hardware.device.type)]
                end = fit(model, [options, "fp16_allreduce"], on=hardware, plugins=plugins, max_steps=2)
                for key in ["net.bias"] if options.name == "dgc" else end:  # DGC holds most of a matrix back
                    assert_same(end[key] / (slope * rate), torch.full_like(end[key], -2), 2e-3)

    hardware.run(2, work)


@pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="this Lightning has no WeightAveraging")
def test_localsgd_gives_all_ranks_one_running_average(hardware):
    class Validated(Model):
        def val_dataloader(self):
            return [0]

        def validation_step(self, batch, batch_idx):
            self.validated.append({key: value.cpu().clone() for key, value in self.state_dict().items()})

    def work():
        history = []
        references.localsgd(2, 6, 0, {3, 4, 5, 6}, history=history)

        def mean_of(steps):
            return {key: references.mean(each[key] for each in history[:steps]) for key in history[0]}

        model = Validated()
        model.validated = []
        saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=5, save_on_train_epoch_end=False)
        flags = {"callbacks": [pl.callbacks.WeightAveraging(), saver], "enable_checkpointing": True}
        end = fit(model, [LocalSGD(period=3)], {"exact_eval": False}, on=hardware, val_check_interval=4, **flags)
        assert_same(model.validated, [mean_of(4)], 1e-8)  # on a device, torch's averaging weights are float32
        assert_same(torch.load("step=5.ckpt", "cpu")["state_dict"], mean_of(5), 1e-8)
        assert_same(end, mean_of(6), 1e-8)

        with_buffers = pl.callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.5))
        return fit(Model(blocks), [LocalSGD(3), "bf16_allreduce"], on=hardware, callbacks=[with_buffers])

    assert_same(*hardware.run(2, work), 0)


def test_localsgd_with_stochastic_weight_averaging():
    def swa(model, plan):
        averaging = pl.callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1)
        return fit(model, plan, max_epochs=3, callbacks=[averaging])

    def work():
        history = []
        references.localsgd(2, 12, 0, {4, 6, 8, 12}, history=history)
        expected = {key: (history[5][key] + history[11][key]) / 2 for key in history[0]}
        assert_same(swa(Model(), [LocalSGD(4)]), expected)
        return swa(Model(blocks), [LocalSGD(4)])

    assert_same(*run_ranks(2, work), 0)


def test_localsgd_averages_before_validation_and_a_checkpoint_and_after_an_early_end():
    class Validated(Model):
        def val_dataloader(self):
            return [0]

        def on_validation_start(self):
            assert_ranks_agree(self)

        def validation_step(self, batch, batch_idx):
            pass

    class CutShort(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    def work():
        rarely = [LocalSGD(period=100)]
        assert_same(fit(Validated(), rarely, val_check_interval=4), references.localsgd(2, 6, 0, {4, 6}))
        saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_weights_only=True)
        fit(Model(), rarely, callbacks=[saver], enable_checkpointing=True)
        assert_same(torch.load("step=4.ckpt")["state_dict"], references.localsgd(2, 4, 0, {4}))
        assert_same(fit(Model(), rarely, max_steps=3), references.localsgd(2, 3, 0, {3}))
        assert_same(fit(CutShort(), rarely), references.localsgd(2, 3, 0, {3}))

    run_ranks(2, work)


def test_localsgd_syncs_buffers_and_weights_without_gradients_only_when_it_averages():
    class Followed(Model):
        def __init__(self):
            super().__init__(blocks)
            self.follower = nn.Parameter(torch.zeros(1), requires_grad=False)
            self.register_buffer("owner", torch.zeros((), dtype=torch.long))
            self.seen = []

        def training_step(self, batch, batch_idx):
            self.seen.append(self.owner.item())
            self.owner.fill_(self.global_rank)
            self.follower += self.global_rank
            return super().training_step(batch, batch_idx)

    def work():
        model = Followed()
        trainer_for([LocalSGD(period=3)]).fit(model)
        return weights(model), model.seen

    (first, _), (second, seen) = run_ranks(2, work)
    assert_same(first, second, 0)
    assert first["follower"] == BATCHES / 2
    assert seen == [0, 1, 1, 0, 1, 1]
