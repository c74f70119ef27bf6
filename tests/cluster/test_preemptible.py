"""With `Preemptible`, running the same command again continues the job, and ends at one device's weights."""

import os
import random
import signal
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.cluster.restarting import (
    FAULTS,
    KILLED,
    RAISED,
    TERMINATED,
    Logged,
    assert_one_devices_weights,
    fit,
    launch,
    saved_in,
    steps_in,
    supervised,
)
from tests.evaluation.scoring import warnings_given
from tests.hardware import only
from tests.marks import exhaustive
from tests.outputs.test_s3 import s3  # noqa: F401
from tests.ranks import QUIET, run_ranks
from tests.sharded.support import HAS_FSDP
from tests.slurm import REQUEUE, Slurm, mocked_scontrol
from tests.training.support import ROWS, Model, Stream, make_trainer, numbers


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("rank", [0, exhaustive(2)])
def test_a_survivor_saves_the_last_whole_step_and_a_finished_job_stays_finished(out, rank):
    def script():
        codes = launch({"a": 3}, fit, out, ("kill", "backward", 25, rank))
        assert codes == [KILLED if each == rank else RAISED for each in range(3)]
        assert saved_in("a") == ["step-25-save-1.ckpt"]
        for _ in range(2):
            assert launch({"a": 2}, fit, out) == [0, 0]
            assert steps_in(out) == [*range(26), *range(25, 40)]
        assert saved_in("a") == ["step-40-save-2.ckpt"]
        assert_one_devices_weights(out)

    assert supervised(script).count("has saved") == 1


@pytest.mark.parametrize(
    ("kind", "hook"), [("kill", "validation"), exhaustive("sigterm", "validation"), exhaustive("kill", "epoch end")]
)
def test_rank_zero_may_be_lost_outside_the_training_steps_too(out, kind, hook):
    def script():
        assert 0 not in launch({"a": 1, "b": 1}, fit, out, (kind, hook, 6, 0), steps=9)
        assert launch({"b": 1}, fit, out, steps=9) == [0]
        assert steps_in(out) == [*range(9)]
        assert_one_devices_weights(out, steps=9)

    supervised(script)


def test_after_sigterm_every_rank_exits_with_an_error_and_every_node_has_the_checkpoint(out):
    def script():
        assert launch({"a": 1, "b": 2}, fit, out, ("sigterm", "start", 3, 2), steps=9) == [TERMINATED] * 3
        assert saved_in("a") == saved_in("b") == ["step-4-save-1.ckpt"]
        assert launch({"new": 1, "b": 1}, fit, out, steps=9) == [0, 0]
        assert steps_in(out) == [*range(9)]
        assert_one_devices_weights(out, steps=9)

    supervised(script)


@pytest.mark.parametrize("uneven_train", [True, exhaustive(False)])
def test_sigterm_gives_an_error_code_without_the_callback_too(uneven_train):
    def job():
        stop = LambdaCallback(on_train_batch_start=lambda *_: FAULTS["sigterm"]())
        strategy = dp.DistPlugStrategy(uneven_train=uneven_train)
        pl.Trainer(strategy=strategy, accelerator="cpu", callbacks=stop, **QUIET).fit(Model(), DataLoader(ROWS, 4))

    assert run_ranks(1, launch, {"a": 1}, job, backend=None) == [[TERMINATED]]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *map(exhaustive, range(1, 8))])
def test_a_job_that_is_killed_and_resized_at_random_ends_at_one_devices_weights(out, seed):
    def script():
        draw, holder = random.Random(seed), "a"
        options = {"steps": 24, "accumulate_grad_batches": 1 + seed % 2, "val_check_interval": 4}
        for step in sorted(draw.sample(range(1, 23, 2), 4)):
            names = draw.sample([holder, draw.choice([name for name in "abc" if name != holder])], 2)
            nodes = dict(zip(names, draw.choice([(1, 1), (1, 2), (2, 1)]), strict=True))
            kind, rank = draw.choice(["kill", "kill", "sigterm", "raise"]), draw.randrange(sum(nodes.values()))
            fault = kind, draw.choice(["start", "backward", "update", "end"]), step, rank
            print(nodes, fault, flush=True)
            assert 0 not in launch(nodes, fit, out, fault, every=draw.choice([1e-6, 600, 600]), **options)
            # The node of the failed rank never comes back.
            holder = names[rank < nodes[names[0]]]
            assert max(int(name.split("-")[1]) for name in saved_in(holder)) >= step
        assert launch({"new": 1, holder: 1}, fit, out, **options) == [0, 0]
        assert set(steps_in(out)) == {*range(24)}
        assert_one_devices_weights(out, **options)

    supervised(script)


class FailsInUpdate(Logged):
    def configure_optimizers(self):
        (optimizer,), schedulers = super().configure_optimizers()
        optimizer.register_step_post_hook(lambda *_: self.fail_in("optimizer"))
        return [optimizer], schedulers


class HasMomentumEncoder(Logged):
    def training_step(self, batch):
        self.net[0].bias.data = self.net[0].bias.data * 0.99
        return super().training_step(batch)


@pytest.mark.parametrize(
    ("model", "hook", "optimizations", "reason"),
    [
        (FailsInUpdate, "optimizer", (), "in the middle of an update"),
        (HasMomentumEncoder, "backward", (), "had already changed weights"),
        (Logged, "backward", "sharding", "its own part of the optimizer's state"),
        exhaustive(Logged, "backward", "powersgd", "powersgd keeps a state of its own"),
    ],
)
def test_a_state_that_may_be_torn_is_not_saved(out, model, hook, optimizations, reason):
    def script():
        ranks = 2 if optimizations else 1
        for fault, steps, code in ((None, 2, 0), (("raise", hook, 4, 0), 9, RAISED)):
            strategy = dp.DistPlugStrategy(optimizations=optimizations)
            assert launch({"a": ranks}, fit, out, fault, steps=steps, model=model, strategy=strategy) == [code] * ranks
        assert saved_in("a") == ["step-2-save-1.ckpt"]

    output = supervised(script)
    assert reason in output
    assert "step-2-save-1.ckpt is kept" in output


@only("sim")
@pytest.mark.parametrize(("record", "saved"), [("SUCCESS", ["step-2-save-1.ckpt"]), ("REMOTE_ERROR", []), (None, [])])
def test_on_a_device_a_lone_rank_saves_only_if_the_backend_has_recorded_no_error(hardware, out, record, saved):
    def job():
        from lightning_distplug.compat import restarting

        if record is not None:  # as NCCL would say; the simulated backend keeps no record
            restarting._error_of = lambda *_: record
        fault = "raise", "start", 2, torch.distributed.get_rank()
        with pytest.raises(ZeroDivisionError):
            fit(out, fault, **hardware.trainer_args())
        torch.distributed.barrier()
        return saved_in(".")

    assert hardware.run(2, job) == [saved] * 2


@pytest.mark.skipif(not HAS_FSDP, reason="this torch has no FSDP2 on the CPU")
@pytest.mark.parametrize("as_shards", [False, exhaustive(True)])
def test_a_sharded_model_goes_on_from_its_last_timed_checkpoint(out, as_shards):
    class Plain(Logged):
        def __init__(self, *args):
            super().__init__(*args)
            self.net = Model().net

        def on_train_end(self):
            whole = {name: each.full_tensor() for name, each in self.net.state_dict().items()}
            torch.save(whole, out / f"whole{self.global_rank}")

    def job(fault=None):
        strategy = dp.DistPlugModelParallelStrategy(exact_train=True, save_distributed_checkpoint=as_shards)
        with mock.patch("tests.cluster.restarting.weights", lambda _: torch.load(out / "whole0")):
            fit(out, fault, steps=6, every=1e-6, model=Plain, strategy=strategy)

    def script():
        first, second = ({"a": 2}, {"a": 3}) if as_shards else ({"a": 1, "b": 1}, {"new": 2, "b": 1})
        assert launch(first, job, ("kill", "end", 3, 0)) == [KILLED, RAISED]
        assert launch(second, job) == [0] * 3
        assert steps_in(out) == [0, 1, 2, 3, 3, 4, 5]
        assert_one_devices_weights(out, steps=6, model=type("Whole", (Plain,), {"on_train_end": lambda _: None}))

    assert "because the model is sharded" in supervised(script)


def test_a_save_that_is_cut_short_leaves_the_previous_checkpoint(out):
    class DiesInThirdSave(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint(checkpoint, path)
            if checkpoint["global_step"] == 3:
                os.truncate(path, 100)
                FAULTS["kill"]()

    def script():
        plugin = AsyncCheckpointIO(DiesInThirdSave())
        assert launch({"a": 1}, fit, out, steps=5, every=timedelta(microseconds=1), plugins=plugin) == [KILLED]
        whole, cut_short = saved_in("a")
        assert (whole, cut_short.partition(".partial")[0]) == ("step-2-save-2.ckpt", "step-3-save-3.ckpt")
        Path("a/saved/notes.txt").touch()
        assert launch({"a": 1}, fit, out, steps=5) == [0]
        assert steps_in(out) == [0, 1, 2, 2, 3, 4]
        assert saved_in("a") == ["notes.txt", "step-5-save-4.ckpt"]

    supervised(script)


def test_forked_ranks_save_when_one_of_them_is_killed(out):
    def job(fault=None):
        strategy = dp.DistPlugStrategy(exact_train=True, micro_batch_size=4, start_method="fork")
        fit(out, fault, steps=6, strategy=strategy, devices=2)

    with pytest.raises(AssertionError, match="SIGKILL"):
        run_ranks(1, lambda: (os.chdir(out.parent), job(("kill", "backward", 4, 0))), backend=None)
    assert saved_in(out.parent) == ["step-4-save-1.ckpt"]


def test_it_works_from_yaml_beside_a_model_checkpoint_and_keeps_a_job_from_being_overwritten():
    def job():
        from lightning_distplug.cli import DistPlugCLI

        sys.argv[1:], loaders = [], (DataLoader(ROWS[:8], 4), DataLoader(ROWS[8:12], 4))
        for typed, seconds in (("600", 600), ("0.5", 0.5), ("0:10:00", 600), ("1:00:00", 3600)):
            Path("job.yaml").write_text(
                "trainer:\n  strategy: distplug\n  accelerator: cpu\n  max_epochs: 2\n  logger: false\n  callbacks:\n"
                f"  - class_path: Preemptible\n    init_args:\n      folder: saved\n      every: {typed}\n"
                "  - class_path: ModelCheckpoint\n    init_args: {dirpath: saved, monitor: val}\n"
            )
            trainer = DistPlugCLI(Model, args=["--config=job.yaml"], run=False, save_config_callback=None).trainer
            assert trainer.callbacks[0].every == seconds
        trainer.fit(model := Model(), *loaders, ckpt_path="last")
        for keyword, path in (("best", trainer.checkpoint_callback.best_model_path), ("last", "step-4-save-1.ckpt")):
            trainer.validate(model, loaders[1], ckpt_path=keyword)
            assert Path(trainer.ckpt_path).name == Path(path).name
        with pytest.raises(ValueError, match=r'checkpoint of step 4.*Pass `ckpt_path="last"`'):
            make_trainer(callbacks=dp.Preemptible("saved")).fit(Model(), *loaders)
        assert len(saved_in(".")) == 2

    run_ranks(1, job)


def test_slurms_requeue_signal_saves_too(out):
    def job():
        listings = []

        def on_step(trainer, *_):
            listings.append(saved_in("."))
            if trainer.global_step == trainer.global_rank == 1:
                signal.raise_signal(REQUEUE)

        with mocked_scontrol():
            strategy = dp.DistPlugStrategy(cluster_environment=Slurm())
            fit(out, steps=3, strategy=strategy, devices=2, callbacks=[LambdaCallback(on_train_batch_start=on_step)])
        return listings

    assert run_ranks(2, job) == [[[], [], ["step-2-save-1.ckpt"]]] * 2


@pytest.mark.parametrize("ending", ["max_epochs", "EarlyStopping"])
def test_however_a_job_has_ended_running_it_again_trains_no_step(out, ending):
    def job():
        for _ in range(2):
            stops = [EarlyStopping("val", min_delta=1e9, patience=1)] if ending == "EarlyStopping" else []
            fit(out, steps=-1, max_epochs=9 if stops else 2, callbacks=stops)
            assert steps_in(out) == [*range(14)]

    run_ranks(1, job)


def test_bad_settings_are_refused_by_name():
    for every in (0, -1, float("nan"), "ten", None, True, timedelta(0)):
        with pytest.raises(ValueError, match=r"every=.* is not a time"):
            dp.Preemptible("saved", every)
    for folder in (" ", None):
        with pytest.raises(ValueError, match="is not a folder"):
            dp.Preemptible(folder)

    def job():
        Path("file").touch()
        for strategy, folders, message in (
            ("ddp", ["saved"], 'Set strategy="distplug"'),
            (dp.DistPlugStrategy(uneven_train=False), ["saved"], "Leave out uneven_train=False"),
            ("distplug", ["saved", "other"], "twice"),
            ("distplug", ["file" if torch.distributed.get_rank() else "saved"], "on rank 1, FileExistsError"),
        ):
            with pytest.raises(ValueError, match=message):
                make_trainer(strategy, callbacks=list(map(dp.Preemptible, folders))).fit(Model(), DataLoader(ROWS))

    run_ranks(2, job)


@pytest.mark.slow
def test_a_killed_job_goes_on_from_an_object_store(out, s3):  # noqa: F811
    def job(fault=None):
        import fsspec.config

        fsspec.config.conf["s3"] = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"], "key": "owner", "secret": "dummy"}
        fit(out, fault, steps=6, folder="s3://bucket/mine/job/")

    def script():
        import s3fs  # noqa: F401

        assert launch({"a": 3}, job, ("kill", "backward", 4, 0)) == [KILLED, RAISED, RAISED]
        assert launch({"b": 2}, job) == [0, 0]
        assert steps_in(out) == [0, 1, 2, 3, 4, 4, 5]
        assert os.listdir("a") == os.listdir("b") == []

    assert supervised(script).count("has saved") == 1
    keys = [each["Key"] for each in s3[0].list_objects_v2(Bucket="bucket")["Contents"]]
    assert keys == ["mine/job/step-6-save-2.ckpt"]


def test_the_best_model_outlives_a_restart_that_gets_a_new_logger_version():
    class GetsWorse(Model):
        def on_train_epoch_end(self):
            self.log("error", float(self.current_epoch))

    def best_after(epochs):
        best = ModelCheckpoint(monitor="error")
        options = {"logger": CSVLogger("."), "enable_checkpointing": True, "max_epochs": epochs}
        trainer = make_trainer("distplug", callbacks=[best, dp.Preemptible("job")], **options)
        trainer.fit(GetsWorse(), DataLoader(ROWS[:4], 2), ckpt_path="last")
        trainer.strategy.barrier()
        return best.best_model_path, float(best.best_model_score)

    for first, second in run_ranks(2, lambda: [best_after(1), best_after(2)]):
        assert first == second


@pytest.mark.parametrize("as_dataset", [Stream, list])
def test_a_job_whose_ranks_have_their_own_data_goes_on_with_other_ranks_and_misses_no_sample(tmp_path, as_dataset):
    class OwnData(Model):
        def train_dataloader(self):
            return DataLoader(as_dataset(ROWS[:24][self.global_rank :: self.trainer.world_size]), 2)

        def training_step(self, batch):
            seen.extend(numbers(batch))
            return super().training_step(batch)

    def job(**limits):
        trainer = make_trainer(callbacks=[dp.Preemptible(tmp_path)], use_distributed_sampler=False, **limits)
        with warnings_given() as warned:
            trainer.fit(OwnData(), ckpt_path="last")
        return seen, trainer.global_step, warned

    seen = []
    run_ranks(2, job, max_steps=5)
    samples, steps, warned = zip(*run_ranks(3, job), strict=True)
    assert sorted(each for own in samples for each in own) == sorted([*range(24)] * 2)
    assert steps == (5 + 4 + 4,) * 3
    assert any("repeats some samples" in each for each in warned[0])
