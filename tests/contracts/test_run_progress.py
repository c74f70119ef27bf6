"""What the stall report reads from Lightning's loops and stack, and from torch's DataLoader."""

import threading
import time
from itertools import pairwise
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.demos.boring_classes import BoringModel
from torch.utils.data import DataLoader

from lightning_distplug.compat.run_end import until_run_ends
from lightning_distplug.compat.run_progress import BatchCount, current_step, step_counts
from lightning_distplug.compat.stacks import stack_of
from tests.ranks import QUIET, run_ranks


def make_trainer(*callbacks, **flags):
    limits = {f"limit_{stage}_batches": 2 for stage in ("train", "val", "test", "predict")}
    return pl.Trainer(accelerator="cpu", max_epochs=2, callbacks=list(callbacks), **limits, **flags, **QUIET)


def here():
    return stack_of(threading.get_ident())


@pytest.mark.parametrize(("stage", "steps"), [("fit", 10), ("validate", 2), ("test", 2), ("predict", 2)])
def test_each_step_of_each_loop_changes_the_counts(stage, steps):
    counts = []

    class Reads(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx=0):
            assert current_step(trainer) == (batch_idx, True)
            counts.append(step_counts(trainer))

        on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start

    getattr(make_trainer(Reads()), stage)(BoringModel())
    assert len(counts) == steps
    assert all(before != after for before, after in pairwise(counts))


def test_the_stack_starts_at_the_run_and_tells_callbacks_and_loops_apart():
    class Reads(pl.Callback):
        def setup(self, *_, **__):
            self.before = here()

        def on_train_start(self, *_):
            self.within = here()

    callbacks = Reads(), Reads()
    make_trainer(*callbacks).fit(BoringModel())
    for each in callbacks:
        assert (each.before.in_loop, each.within.in_loop) == (False, True)
        assert (each.within.callback, each.within.callback_hook.function) == (id(each), "on_train_start")
        assert each.within.frames[0].function == "_run"


def test_fetching_and_lightnings_own_syncs_show_in_the_stack():
    def fit():
        stacks = {}

        def batches():
            stacks["fetch"] = here()
            yield torch.ones(1, 32)

        class Logs(BoringModel):
            def prepare_data(self):
                pass

            def on_train_epoch_end(self):
                stacks["hook"] = here()
                self.log("value", 1.0, sync_dist=True)

        def reduce(value, *_, **__):
            stacks["log"] = here()
            return value

        trainer = make_trainer(strategy="ddp", devices=1)
        trainer.strategy.reduce = reduce
        with mock.patch.object(dist.ProcessGroup, "monitored_barrier", lambda *_, **__: stacks.update(barrier=here())):
            trainer.fit(Logs(), batches())
        return [
            [name for name, stack in stacks.items() if any(getattr(frame, sign) for frame in stack.frames)]
            for sign in ("fetches", "holds_logged_values", "awaits_prepared_data")
        ]

    assert run_ranks(1, fit) == [[["fetch"], ["log"], ["barrier"]]]


def test_compiling_shows_in_the_stack():
    def compile_and_run():
        stacks = []
        torch.compile(lambda x: x + 1, backend=lambda graph, _: stacks.append(here()) or graph)(torch.ones(1))
        return [any(frame.compiles for frame in stack.frames) for stack in (*stacks, here())]

    assert run_ranks(1, compile_and_run, backend=None) == [[True, False]]


def test_the_profilers_describe_follows_the_last_hook():
    calls = []

    class Model(BoringModel):
        def teardown(self, stage):
            calls.append("teardown")

    trainer = make_trainer()
    until_run_ends(trainer).callback(calls.append, "action")
    trainer.fit(Model())
    assert calls == ["teardown", "action"]


def test_batches_are_counted_for_one_thread():
    count = BatchCount()
    with count.counting():
        assert len(list(DataLoader(range(6), 2))) == 3
        other = threading.Thread(target=list, args=[DataLoader(range(6))])
        other.start()
        other.join()
    list(DataLoader(range(6)))
    assert count.batches == 3


def test_a_loaders_iterator_knows_the_worker_that_it_waits_for():
    def look():
        loader = DataLoader([0, 60], num_workers=2, collate_fn=lambda batch: time.sleep(batch[0]))
        iterator = iter(loader)
        next(iterator)
        thread = threading.Thread(target=next, args=[iterator], daemon=True)
        thread.start()
        while (worker := stack_of(thread.ident).worker) is None:
            time.sleep(0.01)
        return worker == (1, iterator._workers[1].pid)

    assert run_ranks(1, look, backend=None) == [True]
