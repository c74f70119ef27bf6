"""What exact evaluation assumes about Lightning's private API, checked on a stock one-device trainer."""

import inspect

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.loops import _EvaluationLoop, _PredictionLoop
from torch.utils.data import DataLoader, DistributedSampler

from lightning_distplug.compat import loaders, loops, trainer_state
from lightning_distplug.compat.results import local_results, log_shared_values
from tests.evaluation.scoring import Regressor, Scorer, evaluate, loader, make_trainer
from tests.ranks import QUIET, run_ranks


@pytest.mark.parametrize(
    ("ours", "stock"),
    [(loops.ObservedEvaluationLoop, _EvaluationLoop), (loops.ObservedPredictionLoop, _PredictionLoop)],
)
def test_overridden_methods_exist_with_the_same_parameters(ours, stock):
    names = [name for name in vars(ours) if name.startswith("_") and not name.startswith("__")]
    for name in ["setup_data", "reset", "on_run_start", "on_run_end", *names]:
        assert list(inspect.signature(getattr(ours, name)).parameters) == list(
            inspect.signature(getattr(stock, name)).parameters
        )


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_an_observed_loop_gives_the_stock_loops_results(stage):
    def data():
        return [loader(9), loader(0), loader(3)]

    assert run_ranks(1, evaluate, data, stage) == [evaluate(data, stage)]


def test_results_lay_their_state_open_and_never_sync():
    results = local_results(make_trainer().validate_loop._results)
    for value, size in [(1.0, 3), (5.0, 1)]:
        options = {"on_step": True, "sync_dist": True, "sync_dist_fn": pytest.fail, "batch_size": size}
        results.log("validation_step", "loss", torch.tensor(value), **options)
    (step,) = results.take_step_values().values()
    ((key, epoch),) = results.epoch_entries(results.unmerged_epoch_keys()).items()
    assert (step.how.step_name, step.value) == ("loss_step", 5)
    assert (epoch.name, epoch.value, epoch.weight, epoch.reduction, epoch.loader) == ("loss_epoch", 2, 4, "mean", 0)
    for each in (results, local_results(make_trainer().validate_loop._results)):
        each.set_epoch_value(key, epoch, torch.tensor(7.0), torch.device("cpu"), None)
        assert each.metrics(on_step=False)["log"] == {"loss_epoch": 7}
        assert each.unmerged_epoch_keys() == []


def test_shared_values_reach_the_callback_metrics_under_any_name():
    class Logging(Scorer):
        def on_validation_epoch_end(self):
            log_shared_values(self.trainer, {"rows/dataloader_idx_1": 3.0})

    assert evaluate(lambda: loader(3), module=Logging)["metrics"]["rows/dataloader_idx_1"] == 3


def test_prediction_loaders_keep_recording_their_indices():
    trainer = make_trainer()
    trainer.predict(Scorer(), loader(5, drop_last=True))
    prepared = trainer.predict_dataloaders
    assert list(loaders.index_sampler(prepared)) == [[0, 1, 2, 3], [4]]
    twin = loaders.with_index_sampler(prepared, DataLoader([[3], [1]], batch_size=None))
    assert [batch["id"].tolist() for batch in twin] == twin.batch_sampler.seen_batch_indices == [[3], [1]]


@pytest.mark.parametrize("kind", [DistributedSampler, DistributedSamplerWrapper])
def test_padding_is_the_last_sample_of_the_last_ranks(kind):
    samplers = [kind(range(4), num_replicas=3, rank=rank, shuffle=False) for rank in range(3)]
    assert all(map(loaders.pads, samplers))
    assert [list(sampler) for sampler in samplers] == [[0, 3], [1, 0], [2, 1]]


def test_trainer_state():
    seen = {}

    class Probe(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            seen["batch"] = trainer_state.in_training_batch(trainer)

        def on_train_epoch_end(self, trainer, *_):
            seen["epoch"] = trainer_state.in_training_batch(trainer)

        def on_validation_start(self, trainer, *_):
            seen["loaders"] = trainer_state.active_loaders(trainer)

    data, trainer = loader(4), make_trainer(callbacks=[Probe()], max_epochs=1)
    trainer.fit(Regressor(), loader(8), data)
    assert seen == {"batch": True, "epoch": False, "loaders": ([data], "sequential")}
    assert trainer_state.shards_data(trainer)
    assert not trainer_state.runs_in_child(trainer)
    forking = pl.Trainer(accelerator="cpu", strategy="ddp_fork", use_distributed_sampler=False, **QUIET)
    assert trainer_state.runs_in_child(forking)
    assert not trainer_state.shards_data(forking)
