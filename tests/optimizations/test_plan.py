import itertools
import pickle
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from lightning_distplug import DistPlugStrategy
from lightning_distplug.optimizations import (
    DGC,
    LARS,
    Compile,
    LocalSGD,
    Optimization,
    PowerSGD,
    Recompute,
    compile_plan,
)
from tests.optimizations.support import ORDER, compatible

pytestmark = pytest.mark.filterwarnings("ignore:optimizations")


def technique(name, **declared):
    return type(name, (Optimization,), {"name": name, **declared})()


@pytest.mark.parametrize("pair", list(itertools.combinations(ORDER, 2)), ids="+".join)
def test_each_pair_is_ordered_or_refused_by_name(pair):
    for listed in (pair, pair[::-1]):
        if compatible(pair):
            assert compile_plan(listed).applied == list(pair)
        else:
            either = f"({pair[0]}|{pair[1]})"
            with pytest.raises(ValueError, match=rf"{either} conflicts with {either}: \w+.*on_conflict='drop'"):
                compile_plan(listed)


@given(st.lists(st.sampled_from(ORDER), unique=True))
def test_dropping_keeps_a_largest_set_and_prefers_the_first_listed(names):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = compile_plan(names, "drop")
    masks = [
        mask for mask in itertools.product([0, 1], repeat=len(names)) if compatible(itertools.compress(names, mask))
    ]
    best = set(itertools.compress(names, max(masks, key=lambda mask: (sum(mask), mask))))
    assert plan.applied == [name for name in ORDER if name in best]
    assert set(plan.dropped) == set(names) - best
    for name, reason in plan.dropped.items():
        assert any(f"conflicts with {kept}:" in reason for kept in best)
        assert sum(f"dropped {name}," in str(each.message) for each in caught) == 1


@given(st.lists(st.sampled_from(ORDER), unique=True).filter(compatible), st.randoms())
def test_the_order_of_the_request_does_not_matter(names, random):
    assert compile_plan(names) == compile_plan(random.sample(names, len(names)))


def test_the_plan_is_frozen_printable_and_picklable():
    plan = compile_plan(["lars", PowerSGD(rank=2), "localsgd"], "drop", flags={"precision": "bf16-mixed"})
    plan.applied.clear()
    plan.dropped.clear()
    with pytest.raises(AttributeError):
        plan.optimizations = ()
    assert pickle.loads(pickle.dumps(plan)) == plan
    assert str(plan).splitlines() == [
        "name       status   details",
        "powersgd   applied  rank=2, start_step=0",
        "lars       applied  trust_coefficient=0.001, adapt_1d=True, recipe='paper'",
        "localsgd   dropped  conflicts with powersgd: each decides how ranks exchange gradients, and only one can",
        "precision  flag     bf16-mixed",
    ]


@pytest.mark.parametrize(
    "request_",
    [
        "powersgd,fp16_allreduce",
        " Power SGD , FP16-AllReduce, ",
        ("PowerSGD", "FP16AllReduce"),
        [PowerSGD(), "fp16_allreduce, powersgd"],
    ],
)
def test_names_as_people_type_them(request_):
    assert compile_plan(request_) == compile_plan(["powersgd", "fp16_allreduce"])


def test_nothing_or_one_thing_needs_no_list():
    assert [compile_plan(each).applied for each in (None, "", (), "lars", LARS())] == [[], [], [], ["lars"], ["lars"]]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (["shardng"], "no 'shardng'. Did you mean 'sharding'"),
        (["fp16_alreduce"], "Did you mean 'fp16_allreduce'"),
        (["amp"], r"Trainer\(precision"),
        (["gradient_merge"], "accumulate_grad_batches"),
        (["xyz"], "The choices are .*dgc"),
        ([PowerSGD], r"Pass an instance: PowerSGD\(\)"),
        ({"powersgd": {"rank": 2}}, "neither a name nor an option object"),
        ([3], "neither a name nor an option object"),
        (["powersgd", PowerSGD(rank=1)], "listed twice"),
        ([type("Nameless", (Optimization,), {})()], "needs a class attribute `name`"),
    ],
)
def test_a_bad_request_says_what_to_write(request_, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compile_plan(request_)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PowerSGD(rank=0), "rank is 0"),
        (lambda: PowerSGD(start_step=1.5), "start_step is 1.5"),
        (lambda: DGC(sparsity=99.9), "sparsity is 99.9. Pass a number above 0 and below 1"),
        (lambda: DGC(warmup_steps=-1), "warmup_steps is -1"),
        (lambda: LocalSGD(period=True), "period is True"),
        (lambda: LARS(trust_coefficient=0), "trust_coefficient is 0"),
        (lambda: LARS(recipe="simclr"), "recipe is 'simclr'. Choose 'paper' or 'moco_v3'"),
        (lambda: Recompute(modules=[]), r"modules is \[\]"),
        (lambda: Recompute(modules=[int]), "module classes"),
        (lambda: Compile(backend="eager", mode="max-autotune"), "needs backend='inductor'"),
        (lambda: compile_plan([], "ignore"), "Choose 'error' or 'drop'"),
        (lambda: technique("lars"), "which LARS has"),
        (lambda: technique("early", stage="first"), "Choose one of"),
        (lambda: technique("late", after="compile"), "tuples of names"),
        (lambda: DistPlugStrategy(ddp_comm_wrapper=default_hooks.fp16_compress_wrapper), "no ddp_comm_hook to wrap"),
    ],
)
def test_a_bad_option_is_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_a_subclass_joins_the_plan_by_name():
    technique("prune", after=("recompute",), before=("compile",), conflicts={"dgc": "both make things sparse"})
    assert compile_plan("compile,prune,recompute").applied == ["recompute", "prune", "compile"]
    with pytest.raises(ValueError, match="prune conflicts with dgc: both make things sparse"):
        compile_plan("dgc,prune")


@pytest.mark.parametrize("declared", [{"after": ("compile",), "before": ("recompute",)}, {"after": ("sharding",)}])
def test_a_cycle_is_an_error(declared):
    with pytest.raises(ValueError, match=r"cycle: .*loop"):
        compile_plan([technique("loop", **declared), "compile", "recompute", "sharding"], "drop")


@pytest.mark.parametrize("name", ["powersgd", "dgc", "localsgd"])
def test_the_users_hook_conflicts_and_is_never_the_one_dropped(name):
    hook = {"ddp_comm_hook": default_hooks.allreduce_hook}
    with pytest.raises(ValueError, match=f"{name} conflicts with ddp_comm_hook"):
        DistPlugStrategy(optimizations=[name], **hook)
    with pytest.warns(UserWarning, match=f"dropped {name}"):
        plan = DistPlugStrategy(optimizations=[name, "fp16_allreduce"], on_conflict="drop", **hook).plan
    assert plan.applied == ["fp16_allreduce"]
    assert "allreduce_hook" in str(plan)


def test_other_flags_of_lightning():
    with pytest.raises(ValueError, match="sharding conflicts with model_averaging_period"):
        DistPlugStrategy(optimizations="sharding", model_averaging_period=4)
    wrapped = {"ddp_comm_hook": default_hooks.allreduce_hook, "ddp_comm_wrapper": default_hooks.fp16_compress_wrapper}
    with pytest.raises(ValueError, match="bf16_allreduce conflicts with ddp_comm_wrapper"):
        DistPlugStrategy(optimizations="bf16_allreduce", **wrapped)
    with pytest.warns(UserWarning, match="16 bits already"):
        compile_plan("fp16_allreduce", flags={"half_weights": True})
