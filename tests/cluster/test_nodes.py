"""Nodes that share no disk, differ in size, and come and go."""

import multiprocessing
import os
import signal
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.cluster import growing
from tests.cluster.restarting import assert_one_devices_weights, fit, launch, logged, saved_in, steps_in, supervised
from tests.cluster.test_leaving import within
from tests.commands import ROOT, free_port
from tests.marks import exhaustive
from tests.ranks import QUIET
from tests.training.support import ROWS, Model, numbers


def test_last_and_best_are_the_same_on_all_ranks_wherever_the_file_is():
    def job(epochs, resumes_at):
        class Counting(Model):
            seen = None

            def on_train_start(self):
                assert self.current_epoch == resumes_at
                self.seen = []

            def on_train_batch_start(self, batch, _):
                self.seen += numbers(batch)

        saver = ModelCheckpoint("saved", "best", save_last=True, enable_version_counter=False)
        saver.dirpath = "saved"  # as on real nodes, one name is a different folder on each
        options = {**QUIET, "enable_checkpointing": True, "callbacks": saver, "max_epochs": epochs}
        trainer = pl.Trainer(strategy="distplug", accelerator="cpu", **options)
        data = DataLoader(ROWS[:12], 2)
        with mock.patch("lightning_distplug.restarts.copies._CHUNK_BYTES", 1000):
            trainer.fit(model := Counting(), data, data, ckpt_path="last")
        assert sorted(dp.gather(model.seen)) == [*range(12)]
        best = dp.gather([torch.load("saved/best.ckpt")["state_dict"]] if trainer.is_global_zero else [])[0]
        for asked in ["best"] if resumes_at else ["best", "saved/best.ckpt"]:  # a named file is read where it exists
            with mock.patch("lightning.pytorch.strategies.ddp._sync_module_states"):  # which would hide a stale file
                torch.nn.init.zeros_(model.net[0].weight)
                trainer.validate(model, data, ckpt_path=asked, verbose=False)
            torch.testing.assert_close(model.state_dict(), best)

    def script():
        tempfile.tempdir = tempfile.mkdtemp(dir=os.getcwd())
        assert launch({"a": 1, "b": 2}, job, 1, 0) == [0] * 3
        assert launch({"b": 1, "a": 1}, job, 2, 1) == [0] * 2  # only rank 1 has the file
        assert launch({"a": 1, "b": 1}, job, 3, 2) == [0] * 2  # rank 0 has an older one
        assert not [name for name in os.listdir(tempfile.tempdir) if name.startswith("distplug")]

    assert supervised(script).count("no last checkpoint available") == 1


def test_nodes_that_have_each_saved_under_one_name_go_on_from_one_file(tmp_path):
    def script():
        assert launch({"a": 1}, fit, tmp_path / "out", steps=2) == [0]
        (name,) = saved_in("a")
        os.makedirs("b/saved")
        Path("b/saved", name).write_text("what another survivor has saved")
        assert launch({"a": 1, "b": 1}, fit, tmp_path / "out", steps=3) == [0, 0]
        assert steps_in(tmp_path / "out") == [0, 1, 2]

    supervised(script)


@pytest.mark.parametrize(
    ("lightning", "ours"),
    [("lightning.pytorch", "lightning_distplug"), ("pytorch_lightning", "lightning_distplug.pytorch_lightning")],
)
def test_the_trainer_takes_its_devices_and_nodes_from_torchrun_and_refuses_others(lightning, ours):
    lightning, ours = import_module(lightning), import_module(ours)
    os.environ.update(TORCHELASTIC_RUN_ID="job", WORLD_SIZE="5", GROUP_WORLD_SIZE="2", LOCAL_WORLD_SIZE="3")
    os.environ.update(RANK="4", LOCAL_RANK="2", GROUP_RANK="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))

    def launched(**options):
        trainer = lightning.Trainer(strategy="distplug", accelerator="cpu", **options, **QUIET)
        with mock.patch("torch.set_num_threads"):
            return trainer.strategy.launcher.launch(lambda: trainer)

    for options in ({}, {"devices": 3}, {"devices": 3, "num_nodes": 2}):
        trainer = launched(**options)
        assert (trainer.num_devices, trainer.num_nodes) == (3, 2)
        assert trainer.distributed_sampler_kwargs == {"num_replicas": 5, "rank": 4}
    with pytest.raises(ValueError, match=r"4 device\(s\) on this node, but torchrun has started 3"):
        launched(devices=4)
    with pytest.raises(ValueError, match="num_nodes=3, but torchrun's job has 2"):
        launched(num_nodes=3)

    class Sharded(lightning.LightningModule):
        configure_model = training_step = configure_optimizers = lambda self: None

    strategy = ours.DistPlugModelParallelStrategy()
    with pytest.raises(ValueError, match="tensor_parallel_size"):
        lightning.Trainer(strategy=strategy, accelerator="cpu", **QUIET).fit(Sharded(), DataLoader(ROWS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "leaving"),
    [("forked", signal.SIGTERM), exhaustive("forked", signal.SIGKILL), exhaustive("interpreters", signal.SIGTERM)],
)
def test_a_node_joins_a_torchrun_job_and_leaves_again(tmp_path, workers, leaving):
    if leaving == signal.SIGTERM and torch.__version__ < "2.8":
        pytest.skip("an older torchrun closes the job's rendezvous when it gets SIGTERM")
    out, port = tmp_path / "out", free_port()

    def agent(node, ranks):
        from torch.distributed.run import main

        os.mkdir(node)
        os.chdir(node)
        os.environ.update(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", PYTHONPATH=str(ROOT), OMP_NUM_THREADS="1")
        settings = f"is_host={int(node == 'b')},last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5"
        flags = ["--nnodes=1:2", f"--nproc-per-node={ranks}", "--max-restarts=5", "--local-addr=127.0.0.1"]
        flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf={settings}"]
        flags += ["--run-path", "--start-method=fork"] if workers == "forked" else []  # which saves their imports
        main([*flags, "--rdzv-id=job", growing.__file__, str(out)])

    def script():
        fork = multiprocessing.get_context("fork")
        first, second = fork.Process(target=agent, args=("b", 1)), fork.Process(target=agent, args=("a", 2))
        try:
            first.start()
            assert within(120, lambda: len(logged(out)) > 100)
            second.start()
            assert within(120, (out / "joined").exists)
            node = psutil.Process(second.pid)
            for process in [node] if leaving == signal.SIGTERM else [node, *node.children(recursive=True)]:
                process.send_signal(leaving)
            first.join(200)
            assert first.exitcode == 0
        finally:
            for process in psutil.Process().children(recursive=True):  # torchrun's workers leave our process group
                process.kill()
        rank_counts = [ranks for _, ranks, _ in logged(out)]
        assert [each for at, each in enumerate(rank_counts) if each != [0, *rank_counts][at]] == [1, 3, 1]
        assert set(steps_in(out)) == {*range(growing.STEPS)}
        assert len(steps_in(out)) <= growing.STEPS + (leaving == signal.SIGKILL)
        assert [name.split("-")[1] for name in saved_in("b")] == ["400"]
        assert_one_devices_weights(out, steps=growing.STEPS, model=growing.LongRun, limit_val_batches=0)

    supervised(script)
