import os
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import lightning_distplug
from tests.commands import Job
from tests.ranks import RankFailure, run_ranks


def test_ranks_share_a_group():
    def total():
        value = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(value)
        return dist.get_rank(), value.item()

    assert run_ranks(3, total) == [(0, 6), (1, 6), (2, 6)]


def test_ranks_run_the_code_under_test():
    assert run_ranks(1, lambda: lightning_distplug.__file__) == [lightning_distplug.__file__]


def test_the_first_failure_ends_the_run():
    def fail():
        assert dist.get_rank() == 0, "only rank 1 says this"
        time.sleep(600)

    with pytest.raises(RankFailure, match="only rank 1 says this"):
        run_ranks(2, fail)


def test_a_hang_shows_its_stack_and_leaves_no_process(tmp_path):
    def stuck_here():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    with pytest.raises(RankFailure, match=r"(?s)deadline.*stuck_here"):
        run_ranks(2, stuck_here, deadline=3)
    assert [psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir()] == [False, False]


def test_a_command_that_leaves_a_process_fails(tmp_path):
    with Job([sys.executable, "-c", "import os, time; os.fork() or time.sleep(600)"], tmp_path) as job:
        with pytest.raises(AssertionError, match="still running"):
            job.wait(1)
        left = job.processes()
    assert left
    assert not job.processes()
