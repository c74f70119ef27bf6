"""What the user set up in `configure_optimizers` keeps working."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler

from lightning_distplug.optimizations import DGC, LARS, LocalSGD, PowerSGD
from tests.optimizations import references
from tests.optimizations.support import (
    Model,
    adamw,
    assert_ranks_agree,
    assert_same,
    batch_for,
    caught_warnings,
    distance,
    fit,
    mlp,
    optimizer_for,
    sgd,
    stock_fit,
    trainer_for,
    weights,
)
from tests.ranks import run_ranks


class Grouped(Model):
    """Two groups, and nested schedulers that end at rate zero after four steps."""

    def configure_optimizers(self):
        groups = [{"params": self.net[0].parameters(), "lr": 0.0}, {"params": self.net[1:].parameters()}]
        self.kept = optimizer = self.make_optimizer(groups)
        fall = lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=2)
        schedule = lr_scheduler.SequentialLR(optimizer, [lr_scheduler.ConstantLR(optimizer, 0.5), fall], [2])
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_train_batch_start(self, batch, batch_idx):
        self.before = weights(self)

    def on_train_batch_end(self, *_):
        self.moved = [*getattr(self, "moved", []), distance(self.before, weights(self)) > 1e-12]
        for scheduler in (self.lr_schedulers(), *self.lr_schedulers()._schedulers):
            assert scheduler.optimizer is self.trainer.optimizers[0]
        assert self.kept.param_groups[1]["lr"] == self.trainer.optimizers[0].param_groups[1]["lr"]


def test_groups_and_nested_schedulers_steer_the_real_step():
    def plain(groups):
        return torch.optim.SGD(groups, lr=0.1)

    def work():
        for names in ("lars", "lamb", "sharding", "lars,sharding", "lamb,sharding", "dgc", "powersgd", "localsgd"):
            model = Grouped(optimizer=adamw if "lamb" in names else plain)
            with caught_warnings() as texts:
                end = fit(model, names)
            assert model.moved == [True] * 4 + [False] * 2, names
            assert_same(end["net.0.weight"], weights(Model())["net.0.weight"], 0)
            assert not [text for text in texts if "optimizer.step()" in text], names

    run_ranks(2, work)


class Demanding(torch.optim.Optimizer):
    """Has a required argument, which it keeps outside its groups."""

    def __init__(self, parameters, strength):
        super().__init__(parameters, {})
        self.strength = strength

    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            for each in group["params"]:
                each.data -= self.strength * each.grad
        return loss


def test_sharding_equals_the_unsharded_run():
    def one_cycle(parameters):
        optimizer = adamw(parameters)
        return [optimizer], [{"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.1, 6), "interval": "step"}]

    class Meddling(Model):
        def configure_optimizers(self):
            self.kept = adamw(self.net[0].named_parameters())
            return self.kept

        def on_before_optimizer_step(self, optimizer):
            self.kept.param_groups[0]["lr"] *= 0.5

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                self.trainer.optimizers[0].add_param_group({"params": list(self.net[2].named_parameters())})

    def work():
        for build, others, flags in [
            (lambda: Model(optimizer=one_cycle), [], {"gradient_clip_val": 0.1}),
            (lambda: Model(optimizer=lambda p: torch.optim.Adagrad(p, initial_accumulator_value=1.0)), [], {}),
            (lambda: Model(optimizer=lambda p: Demanding(p, 0.1)), [], {}),
            (lambda: Model(lambda: nn.Linear(12, 3)), [], {}),  # fewer tensors than ranks
            (Meddling, [], {}),
            (lambda: Model(optimizer=adamw), ["lamb"], {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}),
            (lambda: Model(dtype=torch.float32), ["lars"], {"precision": "bf16-mixed"}),
        ]:
            assert_same(fit(build(), ["sharding", *others], **flags), fit(build(), others, **flags), 0)

    run_ranks(3, work)


def test_each_rank_holds_only_its_share_of_the_state():
    def net():
        return nn.Sequential(*(nn.Linear(12, 12) for _ in range(6)), nn.Linear(12, 3))

    def work():
        trainer = trainer_for("sharding")
        trainer.fit(Model(net, adamw))
        return sum(each["exp_avg"].numel() for each in trainer.optimizers[0].state.values())

    held, total = run_ranks(3, work), sum(each.numel() for each in net().parameters())
    assert sum(held) == total
    assert max(held) < 0.36 * total


def test_the_wrong_optimizer_is_a_clear_error():
    def mixed():
        return nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])

    class TwoDtypes(Model):
        def setup(self, stage):
            self.net[1].float()

    class OwnStep(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    class Stale(Model):
        def configure_optimizers(self):
            self.kept = sgd(self.parameters())
            return self.kept

        def on_train_batch_end(self, *_):
            self.kept.step()

    def work():
        for name, model, message in [
            ("lars", Model(optimizer=adamw), "lars builds on torch.optim.SGD, but configure_optimizers returned AdamW"),
            ("lars", Model(optimizer=OwnStep), "returned OwnStep"),
            ("lamb", Model(), "lamb builds on torch.optim.Adam or torch.optim.AdamW, but .* returned SGD"),
            ("lars,lamb", Model(), "lamb builds on .* returned SGD"),
            ("dgc", Model(optimizer=adamw), "dgc conflicts with AdamW"),
            ("dgc,sharding", Model(optimizer=torch.optim.Adam), "dgc conflicts with Adam"),
            ("sharding", Model(optimizer=torch.optim.LBFGS), "LBFGS needs all parameters"),
            ("sharding", TwoDtypes(mixed), "one dtype to an optimizer, but SGD has torch.float32 and torch.float64"),
            ("sharding", Model(optimizer=lambda p: ZeroRedundancyOptimizer(p, torch.optim.SGD)), "wraps another"),
            ("sharding", Model(optimizer=lambda p: None), "nothing to shard"),
            ("lars", Stale(), r"Step the one from self.optimizers\(\)"),
        ]:
            with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
                fit(model, name)

    run_ranks(2, work)


class Pair(Model):
    """Two networks that train in turn. The second's loss also leaves gradients on the first, as in a GAN."""

    def __init__(self, first=sgd, second=sgd, wrapped=True):
        super().__init__()
        self.other = mlp().double()
        self.automatic_optimization = False
        self.makers, self.wrapped = (first, second), wrapped

    def configure_optimizers(self):
        return [make(net.parameters()) for make, net in zip(self.makers, (self.net, self.other), strict=True)]

    def training_step(self, batch, batch_idx):
        first, second = self.optimizers(use_pl_optimizer=self.wrapped)
        first.zero_grad()
        self.manual_backward(self.loss(self.global_rank, batch_idx))
        first.step()
        inputs = batch_for(self.global_rank, batch_idx)[0]
        second.zero_grad()
        self.manual_backward((self.other(inputs) - self.net(inputs)).square().mean())
        second.step()


@pytest.mark.slow
def test_several_optimizers():
    unused = {"find_unused_parameters": True}

    def work():
        assert_same(fit(Pair(sgd, adamw), "sharding", unused), stock_fit(Pair(sgd, adamw), unused))
        start = weights(Pair())
        for options, alone in [
            (PowerSGD(rank=2), None),
            (DGC(0.9, warmup_steps=0), None),
            (LocalSGD(period=8), LocalSGD(period=4)),  # two steps to a batch
            (LARS(), None),
            ("lamb", None),
            ("bf16_allreduce", None),
        ]:
            make = optimizer_for(options)
            model = Pair(make, make)
            end, expected = fit(model, [options], unused), fit(Model(optimizer=make), [alone or options])
            assert_ranks_agree(model)
            assert_same({key: end[key] for key in expected}, expected)
            assert all(not torch.equal(end[key], start[key]) for key in start)

        with caught_warnings() as texts:
            fit(Pair(sgd, adamw), "lars", unused)
        assert any("leaves your AdamW unchanged" in text for text in texts) == (dist.get_rank() == 0)
        for name in ("powersgd", "dgc", "localsgd"):
            with pytest.raises(RuntimeError, match="use_pl_optimizer=False"):
                fit(Pair(wrapped=False), name, unused)

    run_ranks(2, work)


def test_lars_and_lamb_take_an_optimizer_each():
    class Probed(Model):
        """A backbone under SGD, and under AdamW a second network with the same start and task."""

        def __init__(self):
            super().__init__()
            self.probe, self.automatic_optimization = Model().net, False

        def configure_optimizers(self):
            return sgd(self.net.parameters()), adamw(self.probe.parameters())

        def training_step(self, batch, batch_idx):
            inputs, targets = batch_for(self.global_rank, batch_idx)
            self.zero_grad()
            self.manual_backward(sum(nn.functional.mse_loss(net(inputs), targets) for net in (self.net, self.probe)))
            for optimizer in self.optimizers():
                optimizer.step()

    def work():
        backbone = references.layerwise(2, [0.05] * 6, references.lars(0.001))
        probe = references.layerwise(2, [0.01] * 6, references.lamb(0.1))
        for plan in (["lars", "lamb"], ["lamb", "sharding", "lars"]):
            with caught_warnings() as texts:
                end = fit(Probed(), plan)
            assert_same(end, backbone | {key.replace("net", "probe"): value for key, value in probe.items()})
            assert not [text for text in texts if "unchanged" in text]

        model, trainer = Model(), trainer_for(["lars", "lamb"], {"on_conflict": "drop"})
        with caught_warnings() as texts:
            trainer.fit(model)
        assert_same(weights(model), backbone)
        assert (trainer.strategy.plan.applied, list(trainer.strategy.plan.dropped)) == (["lars"], ["lamb"])
        return any("dropped lamb" in text for text in texts)

    assert run_ranks(2, work) == [True, False]


def test_sharding_keeps_the_rate_monitors_keys():
    def keys(model, plan):
        monitor, unused = pl.callbacks.LearningRateMonitor("step"), {"find_unused_parameters": True}
        fit(model, plan, unused, max_steps=1, callbacks=[monitor], logger=pl.loggers.CSVLogger("."))
        return list(monitor.lrs)

    def work():
        assert keys(Grouped(), "sharding") == ["lr-SGD/pg1", "lr-SGD/pg2"]
        assert keys(Pair(sgd, adamw), "sharding") == ["lr-SGD", "lr-AdamW"]
        assert keys(Pair(), "sharding") == keys(Pair(), []) == ["lr-SGD", "lr-SGD-1"]
        assert keys(Model(), "lars,sharding") == keys(Model(), "lars")

    run_ranks(1, work)


def test_a_plateau_scheduler_and_the_rate_monitor_see_the_new_optimizer():
    class Stalled(Model):
        def configure_optimizers(self):
            optimizer = sgd(self.parameters())
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "flat"}

        def on_train_batch_end(self, *_):
            self.log("flat", 1.0, batch_size=1)

    def work():
        monitor = pl.callbacks.LearningRateMonitor("epoch")
        fit(Stalled(), "lars,sharding", max_epochs=4, callbacks=[monitor], logger=pl.loggers.CSVLogger("."))
        assert list(monitor.lrs.values()) == [[0.05, 0.05, 0.025, 0.0125]]

    run_ranks(1, work)


def test_the_users_step_hooks_still_run():
    def work():
        for names in ("lars", "sharding", "lars,sharding"):
            calls = []

            def hooked(parameters, calls=calls):
                optimizer = sgd(parameters)
                optimizer.register_step_post_hook(lambda *_: calls.append(1))
                return optimizer

            fit(Model(optimizer=hooked), names, max_steps=3)
            assert len(calls) == 3, names

    run_ranks(1, work)
