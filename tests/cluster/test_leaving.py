"""How ranks end: after an error on a device's backend, and when a launcher signals their process groups."""

import atexit
import contextlib
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _destroy_dist_connection
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from tests.cluster import preempted
from tests.cluster.launching import start
from tests.cluster.test_faults import wait_for
from tests.commands import free_port
from tests.hardware import only
from tests.ranks import RankFailure, run_ranks
from tests.training.support import ROWS, Model, make_trainer

can_abort = pytest.mark.skipif(not hasattr(dist.ProcessGroup, "abort"), reason="this torch aborts only NCCL's groups")


def within(seconds, condition):
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        time.sleep(0.02)
    return condition()


@contextlib.contextmanager
def exit_handlers(hardware):
    """Run those that the block registers, which a forked rank would skip."""
    atexit._clear()
    if hardware.simulated:  # Lightning does so for NCCL
        atexit.register(_destroy_dist_connection)
    yield
    atexit._run_exitfuncs()


class Failing(Model):
    def on_train_epoch_end(self):
        if self.global_rank == 0:
            self.saw_it_leave = within(10, Path("left").exists)
        raise OSError("the disk is on fire")


@can_abort
@only("sim", "cuda")
@pytest.mark.parametrize("where", ["in a fit", "after a fit"])
def test_a_rank_that_raises_leaves_without_the_others(hardware, where):
    def script():
        with exit_handlers(hardware):
            model = Failing() if where == "in a fit" else Model()
            with contextlib.suppress(OSError):  # as Hydra and the spawn launcher catch it, to exit with a code
                hardware.trainer(max_epochs=1).fit(model, DataLoader(ROWS[:8], 4))
            if where == "after a fit":
                sys.last_value = OSError()  # as Python notes an error that nothing has caught
                model.saw_it_leave = dist.get_rank() or within(10, Path("left").exists)
        Path("left").touch()
        return getattr(model, "saw_it_leave", True)

    assert all(hardware.run_unconnected(2, script))


@can_abort
@only("sim", "cuda")
def test_ranks_that_go_on_after_an_error_finish_their_collectives(hardware):
    def script():
        aborted, abort = [], dist.ProcessGroup.abort
        dist.ProcessGroup.abort = lambda group: (aborted.append(group), abort(group))
        Path("left").touch()
        with exit_handlers(hardware):
            with pytest.raises(OSError, match="on fire"):
                hardware.trainer(max_epochs=1).fit(Failing(), DataLoader(ROWS[:8], 4))
            dist.all_reduce(total := torch.ones(1, device=hardware.device))
        return aborted, total.item(), dist.is_initialized()

    assert hardware.run_unconnected(2, script) == [([], 2, False)] * 2


def as_under_torchrun():
    trainer = make_trainer()  # Lightning would ask for torchrun's other variables
    os.environ["TORCHELASTIC_RUN_ID"] = "job"
    return trainer


@pytest.mark.parametrize("loader", ["torch.utils.data.DataLoader", "torchdata.stateful_dataloader.StatefulDataLoader"])
def test_sigterm_for_the_process_group_stops_a_fit_between_steps(loader):
    class Signalled(Model):
        def training_step(self, batch):
            if self.global_step == 2:
                os.killpg(groups[1 - self.global_rank], signal.SIGTERM)  # from outside, as torchrun does
                time.sleep(0.3)
            return super().training_step(batch)

    groups = [None, None]

    def fit():
        dist.all_gather_object(groups, os.getpgrp())
        module, _, name = loader.rpartition(".")
        data = getattr(pytest.importorskip(module), name)(ROWS, 4, num_workers=1, worker_init_fn=own_start)
        with pytest.raises(SIGTERMException):
            (trainer := as_under_torchrun()).fit(Signalled(), data)
        assert data.worker_init_fn is own_start
        return trainer.global_step, Path(f"started by {os.getpid()}").exists()

    def own_start(_):
        Path(f"started by {os.getppid()}").touch()

    first, second = run_ranks(2, fit)
    assert first == second
    assert first in ((3, True), (4, True))


def test_a_stuck_worker_does_not_outlive_a_killed_rank(tmp_path):
    def stuck(_):
        (tmp_path / str(os.getpid())).touch()
        os.killpg(os.getpgid(multiprocessing.parent_process().pid), signal.SIGKILL)
        time.sleep(60)

    def fit():
        as_under_torchrun().fit(Model(), DataLoader(ROWS, 4, num_workers=1, collate_fn=stuck))

    def has_ended():
        try:
            return psutil.Process(int(worker.name)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with pytest.raises(RankFailure, match="code -9"):
        run_ranks(1, fit)
    (worker,) = tmp_path.iterdir()
    assert within(5, has_ended)


@pytest.mark.slow
def test_a_preempted_torchrun_job_with_workers_resumes_to_one_devices_weights(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with start(tmp_path, launcher=[*torchrun, f"--master-port={free_port()}"], script=preempted.__file__) as job:
        wait_for(job, "waiting for the signal")
        job.process.terminate()
        job.wait(60)
        assert "DataLoader worker" not in job.output, job.output
    assert torch.load(tmp_path / "on_exception.ckpt", weights_only=True)["global_step"] in (3, 4)
    (oracle,) = run_ranks(1, preempted.fit, 1, backend=None)
    for weights in run_ranks(2, preempted.fit, 2, tmp_path / "on_exception.ckpt"):
        torch.testing.assert_close(weights, oracle)
