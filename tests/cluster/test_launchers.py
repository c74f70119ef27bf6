"""Every registered name on its real launcher, and jobs that something else launches."""

import logging
import os
import re
import sys
import threading
import warnings
from contextlib import ExitStack

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

import lightning_distplug as dp
from tests.cluster import elastic
from tests.cluster.launching import assert_all_rows, fork_from_a_fresh_process, logging_ranks, start
from tests.commands import free_port
from tests.marks import exhaustive
from tests.ranks import QUIET, run_ranks
from tests.stalls.stalling import assert_last_rank_was_reported

FIND_UNUSED = "_find_unused_parameters_true"
STALL = "--trainer.callbacks+=tests.stalls.stalling.LastRankStalls"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "reporting"), [exhaustive("distplug", 2), ("distplug_spawn", 1)])
def test_subprocess_and_spawn(tmp_path, name, reporting):
    """The plain names start these launchers in the tests of faults, logging and the command."""
    with start(tmp_path, f"--trainer.strategy={name}{FIND_UNUSED}", STALL) as job:
        assert job.wait(180) == 0, job.output
        assert logging_ranks(job.output) == [0]
        assert_last_rank_was_reported(job.output, 2)
    assert_all_rows(tmp_path, 2, reporting)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ending"),
    [
        exhaustive("distplug_fork", ""),
        ("distplug_fork", FIND_UNUSED),
        ("distplug_notebook", ""),
        exhaustive("distplug_notebook", FIND_UNUSED),
    ],
)
def test_fork(tmp_path, name, ending):
    fork_from_a_fresh_process(tmp_path, f"--trainer.strategy={name}{ending}")
    assert_all_rows(tmp_path, 2, 1)


def test_a_forked_ranks_stall(tmp_path):
    fork_from_a_fresh_process(tmp_path, "--trainer.strategy=distplug_fork", STALL)
    assert_last_rank_was_reported((tmp_path / "stderr").read_text(), 2)


def finish_all(jobs):
    with ExitStack() as stack:
        started = [stack.enter_context(job) for job in jobs]
        for job in started:
            assert job.wait(240) == 0, job.output
        return [logging_ranks(job.output) for job in started]


@pytest.mark.slow
def test_torchrun_with_two_nodes_of_two_ranks(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    flags = "--trainer.num_nodes=2", STALL
    nodes = (start(tmp_path, *flags, launcher=[*torchrun, f"--node-rank={node}"]) for node in (0, 1))
    assert finish_all(nodes) == [[0], [2]]
    assert_all_rows(tmp_path, 4, 4)
    assert_last_rank_was_reported((tmp_path / "stderr").read_text(), 4)


@pytest.mark.slow
def test_slurms_variables(tmp_path):
    shared = {"SLURM_NTASKS": "2", "SLURM_NNODES": "2", "SLURM_JOB_NAME": "job", "SLURM_NODELIST": "127.0.0.1"}
    shared.update(SLURM_NTASKS_PER_NODE="1", SLURM_LOCALID="0", MASTER_PORT=str(free_port()))
    flags = "--trainer.num_nodes=2", "--trainer.devices=1"
    tasks = (start(tmp_path, *flags, env={**shared, "SLURM_PROCID": task, "SLURM_NODEID": task}) for task in "01")
    assert finish_all(tasks) == [[0], [1]]
    assert_all_rows(tmp_path, 2, 2)


def test_stages_and_a_second_trainer_leave_nothing_behind():
    def check():
        from tests.cluster.job import Model

        def state():
            handlers = [*logging.getLogger().handlers, logging.lastResort]
            return (
                [
                    (dict(each._forward_hooks), dict(each._forward_pre_hooks), "forward" in vars(each))
                    for each in model.encoder.modules()
                ],
                [list(each.filters) for each in handlers],
                [dict(vars(each)) for each in (logging.Logger, logging.Handler, pl.LightningModule, dist.ProcessGroup)],
                (logging.getLogRecordFactory(), warnings.showwarning, sys.stdout, dist.get_pg_count()),
                threading.enumerate(),
            )

        model = Model()
        before = state()
        for _ in range(2):
            outputs = dp.GatherOutputs()
            callbacks = [dp.BatchShuffle("encoder", splits=2), outputs, dp.RankLogging(prints=True, log_dir=os.curdir)]
            strategy = dp.DistPlugStrategy("2xcpu", optimizations=["recompute", "fp16_allreduce", "sharding"])
            trainer = pl.Trainer(strategy=strategy, callbacks=callbacks, max_epochs=1, **QUIET)
            for stage in (trainer.fit, trainer.test, trainer.predict):
                stage(model)
                assert outputs.outputs[0]["id"].tolist() == list(range(29))
                assert state() == before

    run_ranks(2, check)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="this torch cannot list a store's keys")
def test_torchrun_restarts_after_an_early_failure_and_a_kill_and_ends_with_one_devices_weights(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=2", "--master-addr=127.0.0.1"]
    with start(tmp_path, launcher=[*torchrun, f"--master-port={free_port()}"], script=elastic.__file__) as job:
        assert job.wait(120) == 0, job.output
        assert re.findall(r"start (\d) from step (\d+)", job.output) == [("1", "0"), ("2", "3")], job.output
    (oracle,) = run_ranks(1, elastic.fit, 1, backend=None)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"weights{rank}.pt"), oracle)
