"""What `compat/muted_metrics.py` assumes about torchmetrics and about autograd's threads."""

import gc
import threading

import pytest
import torch
import torchmetrics as tm
from torch.utils.checkpoint import checkpoint

from lightning_distplug.compat.muted_metrics import muted

SCORES, LABELS = torch.tensor([0.9, 0.2, 0.6, 0.7]), torch.tensor([1, 1, 0, 0])


def test_a_metric_that_the_garbage_collector_hides_is_muted():
    count = tm.SumMetric()
    gc.freeze()
    try:
        with muted():
            count.update(4)
            assert count(4) == 4
    finally:
        gc.unfreeze()
    count.update(8)
    assert count.compute() == 8


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_block_is_muted_when_the_backward_pass_runs_it_again(hardware, use_reentrant):
    def count_runs():
        runs, calls = tm.SumMetric().to(hardware.device), []

        def block(inputs):
            calls.append(runs.update(1))
            return inputs.sin()

        def step():
            inputs = torch.ones(2, device=hardware.device, requires_grad=True)
            checkpoint(block, inputs, use_reentrant=use_reentrant).sum().backward()

        step()
        with muted():
            step()
        return runs.compute().item(), len(calls)

    assert hardware.run(1, count_runs) == [(2, 4)]


def test_another_thread_of_the_users_is_not_muted():
    count = tm.SumMetric()
    with muted():
        thread = threading.Thread(target=lambda: count.update(3))
        thread.start()
        thread.join()
    assert count.compute() == 3


def test_a_metric_that_a_stand_in_makes_can_be_computed_there_and_keeps_nothing():
    template = tm.AUROC("binary")
    with muted():
        made = [tm.AUROC("binary"), template.clone(), tm.MetricCollection({"auc": tm.AUROC("binary")})]
        for metric in made:
            metric.update(SCORES, LABELS)
        assert [made[0].compute(), made[1].compute(), made[2].compute()["auc"]] == [0.5] * 3
    for metric in made:
        metric.update(SCORES[::2], LABELS[::2])
    assert [made[0].compute(), made[1].compute(), made[2].compute()["auc"]] == [1] * 3


def test_an_update_that_was_looked_up_in_a_stand_in_counts_afterwards():
    count = tm.SumMetric()
    with muted():
        update = count.update
        update(1)
    update(2)
    assert count.compute() == 2


@pytest.fixture
def without_guards_in_python():
    """One guard that newer versions of torch run in Python happens to look `update` up again."""
    option = "use_lamba_guard_for_object_aliasing"
    with torch._dynamo.config.patch({option: False} if hasattr(torch._dynamo.config, option) else {}):
        yield


@pytest.mark.usefixtures("without_guards_in_python")
@pytest.mark.parametrize("method", ["update", "__call__"])
def test_a_step_that_was_compiled_before_is_muted(method):
    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.error = tm.MeanSquaredError()

        def forward(self, scores):
            getattr(self.error, method)(scores * 2, scores)
            return scores + 1

    torch.compiler.reset()
    step = Step()
    compiled = torch.compile(step, backend="eager")
    for steps in (3, 1):  # so that the stand-in finds code that was compiled for a real step with its update count
        step.error.reset()
        for _ in range(steps):
            compiled(SCORES)
    with muted():
        assert torch.equal(compiled(SCORES), SCORES + 1)
    compiled(SCORES)
    assert step.error.total == 2 * len(SCORES)
