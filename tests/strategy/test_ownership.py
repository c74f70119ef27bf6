"""Options are read or refused, ranks are the Trainer's own, and however a run ends nothing stays patched."""

import logging
import threading
from unittest import mock

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.loops import _EvaluationLoop

import lightning_distplug as dp
from lightning_distplug.compat import patches
from tests.evaluation.scoring import Regressor, Scorer, evaluate, loader, make_trainer, numbers
from tests.ranks import QUIET, run_ranks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exact_evl": False}, "no option 'exact_evl'. Did you mean 'exact_eval'"),
        ({"find_unused_parameter": True}, "Did you mean 'find_unused_parameters'"),
        ({"zzz": 1}, "The options are .*static_graph"),
        ({"eval_batches": "all"}, "Choose one of 'auto', 'whole', 'global'"),
        ({"exact_train": "yes"}, "not a bool"),
        ({"stall_after": 0}, "above 0"),
        ({"stall_after": np.float32("nan")}, "above 0"),
        ({"exact_train": True, "micro_batch_size": np.float64(4)}, "not a count"),
        ({"exact_train": True, "micro_batch_size": True}, "not a count"),
        ({"exact_train": True, "balance": True}, "balance=True .* needs `micro_batch_size`"),
        ({"exact_eval": False, "exact_predict": True}, "needs exact evaluation"),
        ({"exact_eval": False, "uneven_train": False, "shard_streams": True}, "to split a training stream"),
        ({"uneven_train": False, "exact_train": True}, "Leave out uneven_train=False"),
    ],
)
def test_an_option_that_nothing_would_read_is_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dp.DistPlugStrategy(**options)


def test_counts_and_seconds_may_be_numpy_numbers():
    strategy = dp.DistPlugStrategy(exact_train=True, micro_batch_size=np.int64(4), stall_after=np.float32(1.5))
    assert (repr(strategy.micro_batch_size), repr(strategy.stall_after)) == ("4", "1.5")


def test_an_option_that_differs_between_ranks_is_named_on_every_rank():
    exact = {"exact_train": True, "micro_batch_size": 2}
    cases = [
        (dp.DistPlugStrategy, {}, "exact_train", True),
        (dp.DistPlugStrategy, {}, "exact_eval", False),
        (dp.DistPlugStrategy, {}, "uneven_train", False),
        (dp.DistPlugStrategy, {}, "stall_after", None),
        (dp.DistPlugStrategy, {}, "find_unused_parameters", True),
        (dp.DistPlugStrategy, {}, "optimizations", "lars"),
        (dp.DistPlugStrategy, exact, "micro_batch_size", 4),
        (dp.DistPlugStrategy, exact, "balance", True),
        (dp.DistPlugModelParallelStrategy, {}, "exact_train", True),
    ]

    def check():
        for strategy, common, name, value in cases:
            options = {**common, name: value} if dist.get_rank() == 1 else common
            with pytest.raises(dp.CollectiveError, match=f"The strategy's {name} is .* on ranks 0, 2 but .* on rank 1"):
                make_trainer(strategy(**options), max_epochs=1).fit(Regressor(), loader(8))
        with pytest.raises(dp.CollectiveError, match="eval_batches is 'auto' on ranks 0-1 but 'whole' on rank 2"):
            strategy = dp.DistPlugStrategy(eval_batches="whole" if dist.get_rank() == 2 else " Auto")
            make_trainer(strategy).validate(Scorer(), loader(8))

    run_ranks(3, check)


def test_optimizer_state_loads_outside_a_fit():
    strategy, optimizer = dp.DistPlugStrategy(), torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)
    strategy.parallel_devices, strategy.optimizers = [torch.device("cpu")], [optimizer]
    state = optimizer.state_dict()
    state["param_groups"][0]["lr"] = 0.5
    strategy.load_optimizer_state_dict({"optimizer_states": [state]})
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_default_fit_applies_at_most_ten_patches():
    def applied(samples):
        kinds, stock = set(), patches.Patch.wrap
        with mock.patch.object(patches.Patch, "wrap", lambda patch, *args: kinds.add(patch) or stock(patch, *args)):
            make_trainer(max_epochs=1).fit(Regressor(), loader(8), loader(samples))
        return sorted(each.what for each in kinds)

    for even, uneven in run_ranks(2, lambda: (applied(8), applied(7))):
        assert [each for each in uneven if each not in even] == [
            "the collective methods of `ProcessGroup`, and `P2POp.__init__`"
        ]
        assert len(uneven) <= 10, uneven


@given(st.permutations(range(4)), st.booleans())
def test_patches_end_in_any_order_and_equal_ones_apply_once(order, inherited):
    class Base:
        text = "x"

    owner = type("Owner", (Base,), {}) if inherited else Base
    first, second = (lambda text: text + "a"), (lambda text: text + "b")
    patch, wrappers = object.__new__(patches.Patch), [first, second, first, second]
    uses = [patch.wrap(owner, "text", each) for each in wrappers]
    for use in uses:
        use.__enter__()
    for ended, index in enumerate(order):
        assert sorted(owner.text) == sorted({"x", *("abab"[each] for each in order[ended:])})
        uses[index].__exit__(None, None, None)
    assert (owner.text, "text" in vars(owner), patches.patched()) == ("x", not inherited, [])


def snapshot():
    classes = dist.ProcessGroup, dist.P2POp, torchmetrics.Metric, pl.LightningModule, logging.Logger
    methods = {(each, name): value for each in classes for name, value in vars(each).items() if callable(value)}
    return methods | dict.fromkeys(patches.patched())


def changed_since(before):
    now = snapshot()
    return [key for key in now.keys() | before.keys() if now.get(key, 0) is not before.get(key, 0)]


def test_nothing_stays_patched_when_an_exception_hook_raises():
    class Raising(pl.Callback):
        def on_train_batch_end(self, *_):
            raise KeyError("first")

        def on_exception(self, *_):
            raise OSError("second")

    def check():
        before, model = snapshot(), Regressor()
        callbacks = [Raising(), dp.GatherOutputs(), dp.RankLogging(), dp.BatchShuffle("net")]
        trainer = make_trainer(dp.DistPlugStrategy(optimizations="recompute"), callbacks=list(callbacks), max_epochs=1)
        with pytest.raises(OSError, match="second"):
            trainer.fit(model, loader(8), loader(8))
        assert changed_since(before) == []
        assert trainer.callbacks == callbacks
        assert not any(each._forward_hooks or "forward" in vars(each) for each in model.net.modules())

    run_ranks(2, check)


def test_trainers_that_overlap_in_threads_leave_nothing_patched():
    def check():
        before, first_is_in, second_is_in, first_is_out = snapshot(), *(threading.Event() for _ in range(3))
        scores = []

        def validate(arrives, awaits):
            class Waiting(Scorer):
                def on_validation_start(self):
                    arrives.set()
                    assert awaits.wait(60)

            trainer = make_trainer(callbacks=[dp.RankLogging()])
            trainer.validate(Waiting(), loader(9), verbose=False)
            scores.append(numbers(trainer.callback_metrics))
            first_is_out.set()

        threads = [
            threading.Thread(target=validate, args=each)
            for each in ((first_is_in, second_is_in), (second_is_in, first_is_out))
        ]
        threads[0].start()
        assert first_is_in.wait(60)
        threads[1].start()
        for thread in threads:
            thread.join()
        assert changed_since(before) == []
        return scores

    assert run_ranks(1, check) == [[evaluate(lambda: loader(9))["metrics"]] * 2]


def test_a_one_device_trainer_inside_a_larger_job_needs_no_other_rank():
    class Ids(pl.LightningModule):
        def validation_step(self, batch):
            return batch["id"]

    def run():
        if dist.get_rank() == 0:
            outputs = dp.GatherOutputs()
            pl.Trainer(accelerator="cpu", devices=1, callbacks=[outputs], **QUIET).validate(Ids(), loader(5))
            assert outputs.outputs[0].tolist() == list(range(5))
        return dp.gather([dist.get_rank()])

    assert run_ranks(2, run) == [[0, 1]] * 2


def test_a_users_loop_subclass_is_honoured():
    class Counting(_EvaluationLoop):
        steps = 0

        def _evaluation_step(self, *args):
            self.steps += 1
            super()._evaluation_step(*args)

    def run():
        trainer = make_trainer()
        trainer.validate_loop.__class__ = Counting
        trainer.validate(Scorer(), loader(9), verbose=False)
        return type(trainer.validate_loop).__mro__[1], trainer.validate_loop.steps, numbers(trainer.callback_metrics)

    oracle = pytest.approx(evaluate(lambda: loader(9))["metrics"], abs=1e-5)
    assert run_ranks(2, run) == [(_EvaluationLoop, 2, oracle), (_EvaluationLoop, 1, oracle)]
