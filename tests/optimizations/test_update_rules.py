"""Techniques that change the result, against the papers' rules replayed in one process."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LambdaLR

from lightning_distplug.optimizations import DGC, LAMB, LARS, Compile, LocalSGD, PowerSGD
from lightning_distplug.optimizations.techniques.lamb import LambOptimizer
from lightning_distplug.optimizations.techniques.lars import LarsOptimizer, MocoLarsOptimizer
from tests.hardware import exhaustive_on
from tests.optimizations import references
from tests.optimizations.support import (
    ORDER,
    Model,
    adamw,
    assert_ranks_agree,
    assert_same,
    blocks,
    caught_warnings,
    compatible,
    distance,
    fit,
    floats_sent,
    optimizer_for,
    sgd,
    stock_fit,
    weights,
)
from tests.ranks import run_ranks

PARAMETERS = sum(each.numel() for each in Model().parameters())


def check(hardware, model, optimizations, expected, tolerance=1e-9, **flags):
    assert_same(fit(model, optimizations, on=hardware, max_epochs=2, **flags), expected, tolerance)
    assert_ranks_agree(model)
    plain = references.train(dist.get_world_size(), 12, references.cast(torch.float64), model.make_optimizer)
    assert distance(expected, plain) > 100 * tolerance, "the technique changed nothing"


@pytest.mark.parametrize("ranks", [1, 3])
@exhaustive_on("cpu")
def test_powersgd(ranks, hardware):
    def work():
        check(
            hardware, Model(), [PowerSGD(rank=2, start_step=2)], references.train(ranks, 12, references.powersgd(2, 2))
        )
        clipped = references.train(ranks, 12, references.powersgd(1, 0), adamw, clip=0.1)
        check(hardware, Model(optimizer=adamw), [PowerSGD(rank=1), "sharding"], clipped, gradient_clip_val=0.1)

    hardware.run(ranks, work)


@pytest.mark.parametrize("ranks", [1, 3])
@exhaustive_on("cpu")
def test_dgc(ranks, hardware):
    def nesterov(parameters):
        return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01, nesterov=True)

    def work():
        expected = references.dgc(ranks, 12, sparsity=0.98, start=2, warmup=4)
        check(hardware, Model(), [DGC(0.98, 2, warmup_steps=4)], expected)
        check(hardware, Model(), [DGC(0.98, 2, warmup_steps=4), "sharding"], expected)
        expected = references.dgc(ranks, 12, sparsity=0.9, start=0, warmup=0, nesterov=True, clip=0.5)
        check(hardware, Model(optimizer=nesterov), [DGC(0.9, warmup_steps=0)], expected, gradient_clip_val=0.5)

    hardware.run(ranks, work)


def test_localsgd_averages_each_period_and_at_the_end_of_an_epoch(hardware):
    def work():
        check(hardware, Model(), [LocalSGD(period=4, start_step=1)], references.localsgd(3, 12, 1, {5, 6, 9, 12}))
        check(hardware, Model(optimizer=adamw), [LocalSGD(5)], references.localsgd(3, 12, 0, {5, 6, 10, 12}, adamw))

    hardware.run(3, work)


def test_casts(hardware):
    def work():
        for name, dtype in [("fp16_allreduce", torch.float16), ("bf16_allreduce", torch.bfloat16)]:
            with floats_sent() as sent:
                check(hardware, Model(), [name], references.train(2, 12, references.cast(dtype)))
            assert sent == [(dtype, PARAMETERS)] * 12

    hardware.run(2, work)


@exhaustive_on("sim")
def test_lars_and_lamb_follow_a_schedule_through_zero(hardware):
    factors = [0, 0.5, 1, 1, 0, 0.7, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0]

    def scheduled(make):
        def configure(parameters):
            optimizer = make(parameters)
            return [optimizer], [{"scheduler": LambdaLR(optimizer, factors.__getitem__), "interval": "step"}]

        return configure

    def adam(parameters):
        return torch.optim.Adam(parameters, lr=0.01, weight_decay=0.1)

    def work():
        for options, base, rate, rule in [
            (LARS(trust_coefficient=0.2), sgd, 0.05, references.lars(0.2)),
            (LARS(adapt_1d=False), sgd, 0.05, references.lars(0.001, adapt_1d=False)),
            (LARS(trust_coefficient=0.2, recipe="MoCo v3"), sgd, 0.05, references.moco_v3_lars(0.2)),
            (LAMB(), adamw, 0.01, references.lamb(0.1)),
            (LAMB(), adam, 0.01, references.lamb(0.1)),
        ]:
            expected = references.layerwise(2, [rate * each for each in factors[:12]], rule)
            assert distance(expected, stock_fit(Model(optimizer=scheduled(base)), on=hardware, max_epochs=2)) > 1e-3
            for extra in ([], ["sharding"]):
                assert_same(
                    fit(Model(optimizer=scheduled(base)), [options, *extra], on=hardware, max_epochs=2), expected
                )

    hardware.run(2, work)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True, "weight_decay": 0.1}),
        ("moco", {}),
        ("moco", {"momentum": 0.9, "dampening": 0.3}),
        ("moco", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("AdamW", {"amsgrad": True, "betas": (0.8, 0.5)}),
        ("AdamW", {"maximize": True, "eps": 0.1}),
    ],
)
def test_an_unadapted_tensor_follows_torchs_optimizer_and_keeps_its_gradient(kind, settings):
    torch.manual_seed(0)
    ours, theirs = (torch.ones(5, dtype=torch.float64, requires_grad=True) for _ in range(2))
    reference, replacement, options = {
        "SGD": (torch.optim.SGD, LarsOptimizer, LARS(adapt_1d=False)),
        "moco": (torch.optim.SGD, MocoLarsOptimizer, LARS(recipe="moco_v3")),
        "AdamW": (torch.optim.AdamW, LambOptimizer, LAMB(adapt_1d=False)),
    }[kind]
    base, plain = (reference([each], lr=0.1, **settings) for each in (ours, theirs))
    new = replacement(base, options)
    for _ in range(6):
        gradient = torch.randn(5, dtype=torch.float64)
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        new.step()
        plain.step()
        assert_same(ours, theirs)
        assert_same(ours.grad, gradient, 0)


def test_a_tensor_of_zeros_moves_and_a_zero_gradient_is_harmless():
    for build in (lambda p: LarsOptimizer(sgd(p), LARS()), lambda p: LambOptimizer(adamw(p), LAMB())):
        moving, resting = (torch.zeros(2, 2, requires_grad=True) for _ in range(2))
        moving.grad, resting.grad = torch.ones(2, 2), torch.zeros(2, 2)
        build([moving, resting]).step()
        assert (moving < 0).all()
        assert (resting == 0).all()


def test_a_cast_narrows_what_the_others_send_and_they_send_little():
    factors = 2 * (12 + 24 + 24 + 24 + 24 + 3)
    biases = 24 + 24 + 3

    def work():
        for options, expected in [
            (PowerSGD(rank=2), 6 * (factors + biases)),
            (DGC(0.875, warmup_steps=0), 6 * ((PARAMETERS - biases) // 8 + biases)),
            (LocalSGD(period=3), 2 * PARAMETERS),
        ]:
            exact = fit(Model(), [options])
            with floats_sent() as sent:
                rounded = fit(Model(), [options, "fp16_allreduce"])
            assert {dtype for dtype, _ in sent} == {torch.float16}
            assert sum(count for _, count in sent) == expected
            assert 0 < distance(rounded, exact) < 0.02 * distance(exact, weights(Model())), options

    run_ranks(2, work)


@pytest.mark.slow
def test_every_allowed_pair_trains():
    def work():
        start = weights(Model(blocks, dtype=torch.float32))
        for pair in filter(compatible, itertools.combinations(ORDER, 2)):
            if pair == ("lars", "lamb"):
                continue  # they need an optimizer each, as in test_optimizers.py
            model = Model(blocks, optimizer_for(pair), torch.float32)
            with caught_warnings() as texts:
                end = fit(model, [Compile(backend="eager") if name == "compile" else name for name in pair])
            assert_ranks_agree(model)
            assert all(not torch.equal(end[key], start[key]) for key in start), pair
            assert not [text for text in texts if "did nothing" in text], pair

    run_ranks(2, work, deadline=240)
