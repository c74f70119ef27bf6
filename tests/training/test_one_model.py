"""All ranks hold one model, or an error says why not."""

import copy

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BackboneFinetuning, LambdaCallback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import lightning_distplug as dp
from lightning_distplug.optimizations import DGC, LocalSGD, PowerSGD
from tests.marks import exhaustive
from tests.ranks import QUIET, RankFailure, run_ranks
from tests.training.support import (
    OWN_DATA,
    ROWS,
    Manual,
    Model,
    by_hand,
    loss_of,
    make_trainer,
    own_loader,
    weights,
)


class Tuned(Model):
    """`plan` says what changes at which step, and `in_step` whether `training_step` does it or a hook before it."""

    def __init__(self, plan, in_step=False):
        super().__init__()
        self.plan, self.in_step, self.wrappers = plan, in_step, []
        self.net[0].requires_grad_(plan == "freeze")

    @property
    def backbone(self):
        return self.net[0]

    def change(self, step):
        if self.plan == "alternate":
            self.net[0].requires_grad_(step % 2 == 1)
            self.net[2].requires_grad_(step % 2 == 0)
        elif step == 3 and self.plan in ("unfreeze", "freeze"):
            self.net[0].requires_grad_(self.plan == "unfreeze")
        elif step == 3 and self.plan == "swap":
            self.net[0].requires_grad_(True)
            self.net[2].requires_grad_(False)
        elif step == 3 and self.plan == "add":
            torch.manual_seed(self.global_rank)
            self.net.append(nn.Linear(1, 1).to(self.device))
            self.trainer.optimizers[0].add_param_group({"params": list(self.net[-1].parameters())})

    def on_train_batch_start(self, *_):
        if not self.in_step:
            self.change(self.trainer.fit_loop.total_batch_idx)

    def training_step(self, batch):
        if self.in_step:
            self.change(self.trainer.fit_loop.total_batch_idx)
        self.wrappers.append(self.trainer.strategy.model)
        return super().training_step(batch)

    def configure_optimizers(self):
        return torch.optim.SGD((self.net[2] if self.plan == "callback" else self).parameters(), 0.1, momentum=0.9)


def tuned(make, ranks, plan, in_step=False, **options):
    model = Tuned(plan, in_step)
    callbacks = [BackboneFinetuning(1, lambda _: 1.5, verbose=False)] if plan == "callback" else []
    trainer = make(callbacks=callbacks, max_epochs=3, use_distributed_sampler=False, **options)
    trainer.fit(model, DataLoader(ROWS[trainer.global_rank : 32 : ranks], 8 // ranks))
    return weights(model), len(set(model.wrappers))


def on_one_device(*args, **options):
    return tuned(lambda **more: pl.Trainer(accelerator="cpu", **QUIET, **more), 1, *args, **options)[0]


@pytest.mark.parametrize(
    ("hardware", "accumulate"),
    [
        exhaustive("cpu", 1),
        ("cpu", 2),
        ("sim", 1),
        exhaustive("sim", 2),
        *(pytest.param("cuda", count, marks=pytest.mark.cuda) for count in (1, 2)),
    ],
    indirect=["hardware"],
)
def test_parameters_that_are_unfrozen_frozen_or_added_get_one_devices_updates(hardware, accumulate):
    cases = [("callback",), ("unfreeze",), ("unfreeze", True), ("freeze",), ("add",), ("swap",)]

    def check():
        make = lambda **more: hardware.trainer("distplug", **more)  # noqa: E731
        return [tuned(make, 2, *case, accumulate_grad_batches=accumulate) for case in cases]

    for results in hardware.run(2, check):
        for case, (found, wrappers) in zip(cases, results, strict=True):
            torch.testing.assert_close(found, on_one_device(*case, accumulate_grad_batches=accumulate), msg=str(case))
            assert wrappers == 2


def test_parameters_that_are_trained_in_turn_are_wrapped_once_more():
    make = lambda **more: make_trainer("distplug_find_unused_parameters_true", **more)  # noqa: E731
    for found, wrappers in run_ranks(2, tuned, make, 2, "alternate"):
        torch.testing.assert_close(found, on_one_device("alternate"))
        assert wrappers == 2


class TunedByHand(Tuned):
    def __init__(self, plan):
        super().__init__(plan)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


def test_a_parameter_that_gets_its_first_gradient_while_a_rank_has_no_sample():
    cases = [(Tuned, None), (Tuned, 1), (TunedByHand, None)]

    def fit(model, **options):
        pl.Trainer(accelerator="cpu", max_epochs=3, **options, **QUIET).fit(model, DataLoader(ROWS[:7], 5))
        return weights(model)

    def check():
        strategies = (dp.DistPlugStrategy(exact_train=True, micro_batch_size=size) for _, size in cases)
        return [fit(kind("unfreeze"), devices=3, strategy=next(strategies)) for kind, _ in cases]

    torch.testing.assert_close(run_ranks(3, check), [[fit(Tuned("unfreeze"))] * len(cases)] * 3)


def test_each_optimisation_syncs_them_too():
    exact = [["sharding"], [LocalSGD(period=1)], [PowerSGD(rank=4)]]
    others = [
        ["bf16_allreduce"],
        ["lars", "sharding"],
        [LocalSGD(period=3), "fp16_allreduce"],
        [PowerSGD(rank=1)],
        [DGC()],
    ]
    cases = [(each, plan) for each in exact + others for plan in ("callback", "add")]

    def fit(each, plan):
        return tuned(lambda **more: make_trainer(dp.DistPlugStrategy(optimizations=each), **more), 2, plan)[0]

    first, second = run_ranks(2, lambda: [fit(*case) for case in cases])
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for (each, plan), found in zip(cases, first, strict=True):
        if each in exact:
            torch.testing.assert_close(found, on_one_device(plan), msg=f"{each}, {plan}")


class Distilled(Tuned):
    """Has a teacher that gets no gradient. The student's first layer is frozen, unless `plan` changes that."""

    def __init__(self, plan=None):
        super().__init__(plan)
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch):
        with torch.no_grad():
            target = self.teacher(batch[:, :3])
        return super().training_step(batch) + (self.net(batch[:, :3]) - target).square().mean()


class NewTeacherEachEpoch(Distilled):
    def on_train_epoch_start(self):
        self.teacher = copy.deepcopy(self.net)


class SamplesOnRankZero(Distilled):
    """`unfreeze` also unfreezes the teacher, which the optimizer holds."""

    def __init__(self):
        super().__init__("freeze")

    def change(self, step):
        if step == 3 and self.trainer.is_global_zero:
            self.freeze()
            self.unfreeze()


class SamplesOnEveryRank(SamplesOnRankZero):
    def change(self, step):
        self.unfreeze()


class TrainsTheHeadOnly(SamplesOnRankZero):
    """After `unfreeze`, the first layer gets gradients on rank 0, but no optimizer holds it."""

    def __init__(self):
        Distilled.__init__(self, "callback")


class AverageOnRankZero(Tuned):
    def __init__(self, plan="freeze", is_frozen=True):
        super().__init__(plan)
        self.average = copy.deepcopy(self.net).requires_grad_(not is_frozen)

    def change(self, step):
        if self.trainer.is_global_zero:
            for average, trained in zip(self.average.parameters(), self.net.parameters(), strict=True):
                average.data.lerp_(trained.data, 0.5)


def train(model, strategy, ranks=2):
    options = {"accelerator": "cpu", "devices": ranks, "max_epochs": 3, "use_distributed_sampler": False}
    trainer = pl.Trainer(strategy=strategy, **options, **QUIET)
    trainer.fit(model, DataLoader(ROWS[trainer.global_rank : 32 : ranks], 8 // ranks))
    return weights(model), len(set(model.wrappers))


def test_parameters_that_are_not_trained_neither_rebuild_ddp_nor_are_compared():
    cases = {
        "a teacher from deepcopy": (NewTeacherEachEpoch, ""),
        "unfreeze on rank 0": (SamplesOnRankZero, ""),
        "unfreeze on every rank": (SamplesOnEveryRank, ""),
        "unfreeze what no optimizer holds": (TrainsTheHeadOnly, ""),
        "a frozen average": (AverageOnRankZero, ""),
        "an unused average": (lambda: AverageOnRankZero(is_frozen=False), "_find_unused_parameters_true"),
    }

    def check():
        return [(train(make(), f"distplug{end}"), train(make(), f"ddp{end}")[0]) for make, end in cases.values()]

    one_device = [train(make(), "auto", ranks=1)[0] for make, _ in cases.values()]
    for results in run_ranks(2, check):
        for name, ((ours, wrappers), stock), expected in zip(cases, results, one_device, strict=True):
            torch.testing.assert_close(ours, stock, rtol=0, atol=0, msg=name)
            torch.testing.assert_close(ours, expected, msg=name)
            assert wrappers == 1, name


def test_a_teacher_stays_out_of_a_ddp_that_is_built_anew():
    class Unfreezing(NewTeacherEachEpoch):
        def on_train_epoch_start(self):
            super().on_train_epoch_start()
            self.teacher.requires_grad_(True)

    for found, wrappers in run_ranks(2, lambda: train(Unfreezing("unfreeze"), "distplug")):
        torch.testing.assert_close(found, train(Unfreezing("unfreeze"), "auto", ranks=1)[0])
        assert wrappers == 2


def test_a_parameter_that_one_rank_alone_trains_is_named_on_every_rank():
    class OnRankZero(Tuned):
        def change(self, step):
            if self.trainer.is_global_zero:
                super().change(step)

    def check():
        with pytest.raises(dp.CollectiveError, match=r"'net.0.weight' is trained on rank 0 but frozen on rank 1"):
            train(OnRankZero("unfreeze"), "distplug")

    run_ranks(2, check)


class OwnSchedule(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 + 2 * self.global_rank)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class PlainBackward(Manual):
    def manual_backward(self, loss):
        loss.backward()


class FromFirstBatch(Model):
    def training_step(self, batch):
        if self.global_step == 0:
            self.net[2].bias.data.fill_(batch[:, 3].mean())
        return super().training_step(batch)


class Exempt(FromFirstBatch):
    _ddp_params_and_buffers_to_ignore = ("net.2.bias",)


def test_whatever_else_parts_the_replicas_is_named_on_every_rank(hardware):
    def check():
        for model, name, step in [
            (OwnSchedule, "0.weight", 4),
            (PlainBackward, "0.weight", 1),
            (FromFirstBatch, "2.bias", 1),
        ]:
            with pytest.raises(
                dp.CollectiveError, match=f"After {step} optimizer steps, the parameter 'net.{name}' on rank 1"
            ):
                hardware.trainer("distplug", **OWN_DATA).fit(model(), own_loader([16, 12]))
        hardware.trainer("distplug", **OWN_DATA).fit(model := Exempt(), own_loader([16, 12]))
        return model.net[2].bias.item()

    first, second = hardware.run(2, check)
    assert first != second


def test_an_embedding_with_a_largest_norm_trains_as_under_stock():
    class Lookup(Model):
        def __init__(self):
            super().__init__()
            self.net = nn.Embedding(32, 3, max_norm=0.5)

        def training_step(self, batch):
            return self.net(batch[:, 4].long()).sum()

    def fit(strategy):
        make_trainer(strategy, **OWN_DATA).fit(model := Lookup(), own_loader([16, 16]))
        return weights(model)

    for ours, stock in run_ranks(2, lambda: (fit("distplug"), fit("ddp"))):
        torch.testing.assert_close(ours, stock, rtol=0, atol=0)


def test_replicas_are_compared_before_a_validation_or_checkpoint_and_within_rounding(tmp_path):
    def fit(change, **options):
        def nudge(trainer, module, *_):
            if trainer.global_step == 2:
                module.net[0].weight.data[1, 1] *= 1 + change * trainer.global_rank

        model, callbacks = Model(), [LambdaCallback(on_train_batch_end=nudge), *options.pop("callbacks", [])]
        trainer = make_trainer(callbacks=callbacks, max_epochs=1, **options)
        trainer.fit(model, DataLoader(ROWS[:48], 4), DataLoader(ROWS[:8], 4))
        return model.validated_at

    def check():
        assert fit(1e-6, val_check_interval=3) == [3, 6]
        for options in ({"val_check_interval": 3}, {"callbacks": [ModelCheckpoint(tmp_path, every_n_train_steps=3)]}):
            with pytest.raises(dp.CollectiveError, match=r"After 3 optimizer steps, the parameter 'net.0.weight'"):
                fit(0.01, **options)

    run_ranks(2, check)
    assert list(tmp_path.iterdir()) == []


class NoTargets(Model):
    def training_step(self, batch):
        nothing = torch.zeros((), requires_grad=True, device=self.device)
        if self.is_bad(batch):
            return nothing if self.current_epoch else {"loss": 2 * nothing.sum(), "note": "none"}
        return loss_of(self.net, batch)

    def on_train_batch_end(self, outputs, batch, _):
        assert (outputs["loss"] == 0) == bool(self.is_bad(batch)) or dp.is_stand_in(self.trainer)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_constant_loss_is_a_skip(hardware, accumulate):
    def fit():
        model = NoTargets(bad=[0, 8, 24])
        hardware.trainer("distplug", accumulate_grad_batches=accumulate, **OWN_DATA).fit(model, own_loader([16, 16]))
        return weights(model)

    for found in hardware.run(2, fit):
        torch.testing.assert_close(found, by_hand([16, 16], accumulate=accumulate, bad=[0, 8, 24]))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_static_graph_takes_skipped_steps_and_uneven_data(accumulate):
    def fit(bad):
        model, strategy = Model(bad=bad), dp.DistPlugStrategy(static_graph=True)
        make_trainer(strategy, accumulate_grad_batches=accumulate, **OWN_DATA).fit(model, own_loader([24, 16]))
        return weights(model)

    cases = [[4], [28], [4, 28], [8, 32, 12], [20], [0], [0, 24]]
    for results in run_ranks(2, lambda: [*map(fit, cases)]):
        for bad, found in zip(cases, results, strict=True):
            torch.testing.assert_close(found, by_hand([24, 16], accumulate=accumulate, bad=bad), msg=str(bad))


@pytest.mark.parametrize("bad", [0, 8])
def test_a_static_graph_with_unused_parameters_refuses_a_skip(bad):
    def fit():
        model = Model(bad=[bad])
        model.spare = nn.Parameter(torch.ones(1))
        make_trainer(dp.DistPlugStrategy(static_graph=True), **OWN_DATA).fit(model, own_loader([16, 16]))

    with pytest.raises(RankFailure, match=r"static_graph"):
        run_ranks(2, fit, deadline=30)


class Branching(Model):
    def training_step(self, batch):
        return loss_of(self.net[:1] if self.global_step == 2 and dist.get_rank() == 1 else self.net, batch)


def test_parameters_that_one_rank_leaves_unused_are_named_at_once():
    def fit(strategy):
        make_trainer(strategy, **OWN_DATA).fit(model := Branching(), own_loader([16, 16]))
        return weights(model)

    with pytest.raises(
        RankFailure, match=r"On rank 1, .* net.2.weight, net.2.bias, .*distplug_find_unused_parameters_true"
    ):
        run_ranks(2, fit, "distplug", deadline=30)
    torch.testing.assert_close(*run_ranks(2, fit, "distplug_find_unused_parameters_true"), rtol=0, atol=0)
