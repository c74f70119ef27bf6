"""The counters and hook calls of Lightning's fit, which an exact resume reads and sets."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MaxMetric, MeanMetric, PearsonCorrCoef

from lightning_distplug.compat import loader_workers, resumed_scores, resuming
from lightning_distplug.compat.hook_calls import reporting_hooks
from lightning_distplug.compat.training_loops import local_training_results
from tests.ranks import QUIET, run_ranks


def make_trainer(*callbacks):
    return pl.Trainer(accelerator="cpu", max_epochs=2, limit_train_batches=3, callbacks=list(callbacks), **QUIET)


def test_a_fit_counts_on_from_counters_that_are_set():
    seen = []

    def note(trainer, *_):
        seen.append((*resuming.counters_of(trainer)[:4], resuming.step_is_done(trainer)))

    trainer = make_trainer(LambdaCallback(on_train_batch_start=note, on_train_batch_end=note))
    resuming.set_counters(trainer, resuming.Counters(1, 0, 30, 20, False))
    trainer.fit(BoringModel())
    assert seen[:3] == [(1, 1, 31, 20, False), (1, 1, 31, 20, True), (1, 2, 32, 21, False)]
    assert resuming.stamp_of(trainer) == [2, 2, 33]
    assert resuming.had_all_batches(trainer)
    assert len(resuming.validation_loaders(trainer)) == 1
    assert resuming.monitored_values(trainer) is trainer.callback_metrics


def test_a_checkpoints_callback_can_be_put_after_the_modules_hook():
    order = []

    class Saver(pl.callbacks.Checkpoint):
        def on_train_batch_end(self, *_):
            order.append("saver")

    class Module(BoringModel):
        def on_train_batch_end(self, *_):
            order.append("module")

    class Resuming:
        hooks = None

    trainer = pl.Trainer(accelerator="cpu", max_steps=1, logger=False, callbacks=[Saver()])
    trainer.strategy.connect(module := Module())
    with reporting_hooks(trainer, {"on_train_batch_end": lambda run_hook: run_hook()}, Resuming()):
        trainer.fit(module)
    assert order == ["module", "saver"]


def test_tracked_hooks_are_called_as_lightning_calls_them():
    class Tracker:
        monitor_classes = pl.callbacks.EarlyStopping, pl.callbacks.Checkpoint

        def in_turn(self, name, owners):
            yield from owners

    def calls(tracker):
        def note(owner, name):
            return lambda trainer, module, *args: seen.append((owner, name, module._current_fx_name, len(args)))

        seen, callbacks = [], [pl.callbacks.Checkpoint(), pl.Callback()]
        for callback in callbacks:
            for name in ("on_train_batch_end", "on_validation_end", "on_train_epoch_end"):
                setattr(callback, name, note(type(callback), name))
        trainer = pl.Trainer(accelerator="cpu", max_epochs=1, limit_train_batches=2, logger=False, callbacks=callbacks)
        trainer.strategy.connect(module := BoringModel())
        with reporting_hooks(trainer, {}, type("Resuming", (), {"hooks": tracker})):
            trainer.fit(module)
        return seen

    assert calls(Tracker()) == calls(None) != []


def test_the_extra_validation_before_a_stop_is_told_from_one_that_is_due():
    def stop(trainer, *_):
        trainer.should_stop = True
        seen.append((resuming.validates_only_to_stop(trainer), resuming.steps_begun(trainer)))
        trainer.should_stop = False
        assert not resuming.step_is_logged(trainer)

    seen = []
    make_trainer(LambdaCallback(on_train_batch_end=stop)).fit(BoringModel())
    assert seen[:3] == [(True, 1), (True, 2), (False, 3)]


@pytest.mark.parametrize("make_metric", [CatMetric, MaxMetric, MeanMetric])
def test_metrics_states_are_copied_and_joined(make_metric):
    def state_after(rows):
        (metric := make_metric()).update(rows)
        state = resumed_scores.state_of(metric)
        metric.update(rows + 9)
        return resumed_scores.compact_copy(state)

    rows, whole, joined = torch.arange(5.0), make_metric(), make_metric()
    parts = [state_after(rows[:1]), state_after(rows[1:4])]
    assert resumed_scores.can_join(joined) and resumed_scores.fits(joined, parts[0])
    resumed_scores.load_states(joined, parts, torch.device("cpu"))
    joined.update(rows[4:])
    whole.update(rows)
    assert torch.equal(joined.compute(), whole.compute())
    assert not resumed_scores.can_join(PearsonCorrCoef()) and not resumed_scores.fits(PearsonCorrCoef(), parts[0])


def test_a_key_can_be_logged_again_without_changing_its_value():
    trainer, cpu = make_trainer(), torch.device("cpu")
    with local_training_results(trainer) as results:
        for how in ("mean", "sum", "max", "min"):
            results.log("training_step", how, torch.tensor(-3.0), reduce_fx=how, batch_size=2)
        for call in resumed_scores.log_calls(results).values():
            resumed_scores.log_nothing(results, call, None, cpu)
        assert results.metrics(on_step=False)["log"] == dict.fromkeys(("mean", "sum", "max", "min"), -3)


class WorkerSeed:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.utils.data.get_worker_info().seed


def test_workers_get_another_seed_while_the_generator_moves_on_as_usual():
    def start(salt):
        torch.manual_seed(0)
        loader = DataLoader(WorkerSeed(), num_workers=1, persistent_workers=True)
        with loader_workers.other_worker_seed(None if salt is None else loader, salt):
            seed = next(iter(loader)).item()
        assert loader_workers.sampler_of_running_workers(loader) is loader.batch_sampler
        return seed, torch.rand(()).item()

    seeds, draws = zip(*run_ranks(1, lambda: [start(salt) for salt in (None, 1, 2)], backend=None)[0], strict=True)
    assert len(set(seeds)) == 3 and len(set(draws)) == 1
