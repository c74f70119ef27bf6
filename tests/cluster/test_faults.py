"""A fault ends the whole job within 30 seconds, shows its cause, leaves no process, and can be resumed from."""

import gc
import os
import re
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import lightning_distplug as dp
from tests.cluster.launching import assert_all_rows, fork_from_a_fresh_process, start
from tests.marks import exhaustive
from tests.ranks import RankFailure, run_ranks

THREE = "--trainer.devices=3"
FORK = "--trainer.strategy=distplug_fork"


def wait_for(job, text):
    end = time.monotonic() + 180
    while text not in job.output:
        assert job.process.poll() is None or text in job.output, job.output
        assert time.monotonic() < end, job.output
        time.sleep(0.1)


def assert_resumes(folder):
    first = torch.load(folder / "last.ckpt", weights_only=True)
    epochs = first["epoch"] + 2
    fork_from_a_fresh_process(folder, THREE, FORK, f"--trainer.max_epochs={epochs}")
    assert torch.load(folder / "last.ckpt", weights_only=True)["global_step"] == first["global_step"] + 3
    assert_all_rows(folder, 3, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "cause", "place"),
    [
        ("raise", "the disk is on fire", "step"),
        exhaustive("raise", "the disk is on fire", "gather"),
        exhaustive("raise", "the disk is on fire", "shuffle"),
        exhaustive("kill", "SIGKILL", "step"),
        ("kill", "SIGKILL", "gather"),
        exhaustive("kill", "SIGKILL", "shuffle"),
    ],
)
def test_forked_ranks(tmp_path, how, cause, place):
    with pytest.raises(RankFailure, match=f"(?s)^rank 0 ended.*{cause}"):
        fork_from_a_fresh_process(tmp_path, THREE, FORK, f"--model.fault={how} {place} 1")
    assert_resumes(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise gather 1", "the disk is on fire"),
        # Lightning looks at its children every five seconds, and may be the first to notice.
        exhaustive("kill shuffle 1", r"Rank 1 was ended by SIGKILL|\[rank: 1\] Child process .* code -9"),
        exhaustive("kill step 0", "Connection (closed|reset) by peer"),
    ],
)
def test_subprocess_ranks(tmp_path, fault, cause):
    with start(tmp_path, f"--model.fault={fault}") as job:
        wait_for(job, "failing now")
        assert job.wait(30) != 0
        assert re.search(cause, job.output), job.output
    assert_resumes(tmp_path)


@pytest.mark.slow
def test_ctrl_c(tmp_path):
    with start(tmp_path, "--trainer.max_epochs=100000") as job:
        wait_for(job, "finished epoch 2")
        os.killpg(job.process.pid, signal.SIGINT)  # as a terminal does
        assert job.wait(30) != 0
        assert "KeyboardInterrupt" in job.output


@pytest.mark.slow
def test_memory_and_open_files_stay_flat_on_eight_ranks():
    def soak():
        process, rank, readings = psutil.Process(), dist.get_rank(), []
        for call in range(500):
            rows = (call + rank) % 5
            data = {"x": torch.rand(rows, [8, 40_000][call % 4 // 2], requires_grad=True), "name": ["n"] * rows}
            result = dp.unshuffle(*dp.shuffle(data)) if call % 2 else dp.gather(data, sync_grads=True)
            result["x"].sum().backward()
            if call in (99, 499):
                gc.collect()
                readings.append((process.memory_info().rss, process.num_fds(), process.num_threads()))
        return readings

    for (early, *handles), (late, *late_handles) in run_ranks(8, soak, deadline=300):
        assert late_handles == handles
        assert late - early < 16 << 20  # keeping each call's data would add hundreds of MB
