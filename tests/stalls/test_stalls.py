"""Real stalls on real ranks."""

import ctypes
import logging
import os
import re
import signal
import socket
import threading
from pathlib import Path

import lightning.pytorch as pl
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

import lightning_distplug as dp
from tests.stalls.stalling import (
    STALL_AFTER,
    STDERR,
    Model,
    copy_stderr,
    make_trainer,
    reports,
    run_on_tcp,
    seconds,
    stall,
    wait_less_for_answers,
    wait_until,
)


class SlowDisk(Dataset):
    """One rank's third read stalls."""

    def __init__(self, rank, pattern, times=1):
        self.stalls, self.until, self.reads = dist.get_rank() == rank, (pattern, times), 0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.reads += 1
        if self.stalls and self.reads == 3:
            stall(*self.until)
        return torch.ones(1)


def test_a_sleeping_dataset_on_two_nodes_is_reported_once_at_growing_intervals():
    def fit():
        logging.disable(logging.CRITICAL)
        trainer = make_trainer(dp.RankLogging(others_level="CRITICAL", log_dir="logs"), nodes=2, stall_after=1)
        trainer.fit(Model(), DataLoader(SlowDisk(0, "__getitem__", times=3)))
        return STDERR.read_text(), Path(f"logs/rank_{trainer.global_rank}.log").read_text()

    results = run_on_tcp(4, fit, nodes=2)
    stderr = max((text for text, _ in results), key=len)
    first, second, third = found = reports("__getitem__", stderr)
    assert re.fullmatch(
        r"No progress for \d+ s, in epoch 0, training step [12]\.\n"
        r"Rank 0 is fetching a batch: +stalling.py:\d+ in wait_until, from test_stalls.py:\d+ in __getitem__\n"
        r"Ranks 1-3 wait for it in: +\S.*\n",
        third,
    )
    assert seconds(first) >= 1 and seconds(second) >= 2 and seconds(third) >= 4
    assert "The job is moving again" in stderr.partition(third)[2]
    assert [sum(file.count(report) for _, file in results) for report in found] == [1, 1, 1]


def test_a_stuck_worker_is_named():
    class InSecondWorker(SlowDisk):
        def __getitem__(self, index):
            assert not [thread for thread in threading.enumerate() if "distplug" in thread.name]
            if self.stalls and torch.utils.data.get_worker_info().id == 1:
                Path("worker").write_text(str(os.getpid()))
                stall(rf"Rank 1 is fetching a batch: +DataLoader worker 1 \(process {os.getpid()}\) is stuck")
            return torch.ones(1)

    def fit():
        make_trainer().fit(Model(), DataLoader(InSecondWorker(1, ""), num_workers=2))
        return reports(f"process {Path('worker').read_text()}")[0]

    assert "num_workers=0" in run_on_tcp(2, fit)[0]


def report_on_a_deadlock(model, pattern, ranks, **options):
    def fit():
        threading.Thread(target=make_trainer(max_epochs=2, **options).fit, args=[model], daemon=True).start()
        stall(pattern)
        return reports(pattern)[0]

    return run_on_tcp(ranks, fit)[0]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("self.all_gather", lambda module: module.all_gather(torch.ones(1))),
        ("save_checkpoint", lambda module: module.trainer.save_checkpoint("alone.ckpt")),
        ("self.log(sync_dist=True)", lambda module: module.log("alone", 1.0, sync_dist=True)),
        ("lightning_distplug.gather", lambda module: dp.gather(torch.ones(1))),
        ("torch.distributed.recv", lambda module: dist.recv(torch.ones(1), 1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_collective_on_rank_zero_alone(name, call):
    class Lone(Model):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                call(self)

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                dist.broadcast(torch.ones(1), 0)

    # By default the others meet a lone gather, checkpoint or logged value at the epoch's end, so that it does not hang.
    uneven_train = "recv" in name
    report = report_on_a_deadlock(Lone(), rf"Rank 0 waits in: +{re.escape(name)}", 3, uneven_train=uneven_train)
    headline, odd, others, note, causes = report.splitlines()
    assert headline.endswith("in epoch 0.")
    assert odd.startswith("Rank 0") and ("in on_train_epoch_end" in odd or "log" in name)
    assert others.startswith("Ranks 1-2 wait in:")
    assert "different collectives" in note and "save_checkpoint" in causes


def test_hooks_before_and_after_the_loops_and_a_run_that_one_rank_starts():
    class Hooks(Model):
        def prepare_data(self):
            stall(r"Rank 0 is in: .* in prepare_data\nRank 1 waits for it in: +the barrier after prepare_data")

        def on_fit_end(self):
            if self.global_rank == 0:
                stall(r"in on_fit_end\nRank 1 has already left this run")

    class Last(Model):
        def teardown(self, stage):
            if self.global_rank == 1:
                stall(r"on rank 1 .*\nRank 1 is in: .* in teardown\nRank 0 has left this run")

    def fit():
        wait_less_for_answers()
        for model in (Hooks(), Last()):
            make_trainer().fit(model)
            dist.barrier()
        if dist.get_rank() == 1:
            stall(r"Rank 1 has not started this run.\n.*\nEvery rank must call fit")
        make_trainer().fit(Model())
        return reports("prepare_data")[0]

    assert "in trainer.fit, outside its loop." in run_on_tcp(2, fit)[0]


def hold_the_gil(until):
    """A function of a `PyDLL` runs with the GIL held."""
    os.mkfifo("release")
    if os.fork() == 0:
        until()
        open("release", "w").close()
        os._exit(0)
    ctypes.PyDLL(None).open(b"release", os.O_RDONLY)


def stop_this_process(until):
    if os.fork() == 0:
        wait_until(lambda: psutil.Process(os.getppid()).status() == psutil.STATUS_STOPPED)
        until()
        os.kill(os.getppid(), signal.SIGCONT)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGSTOP)


def freezing(rank, freeze, *patterns):
    def fit():
        class Freezes(pl.Callback):
            def on_train_batch_start(self, trainer, module, batch, batch_idx):
                if (trainer.global_rank, batch_idx) == (rank, 2):
                    freeze(lambda: wait_until(lambda: all(map(reports, patterns))))

        wait_less_for_answers()
        make_trainer(Freezes()).fit(Model())
        dist.barrier()
        return os.getpid(), STDERR.read_text()

    return run_on_tcp(3, fit)[rank]


@pytest.mark.slow
# The store's server needs no GIL, so it still works when its host is held in C.
@pytest.mark.parametrize(("rank", "freeze", "others"), [(0, hold_the_gil, "1-2"), (1, stop_this_process, "0, 2")])
def test_a_frozen_rank(rank, freeze, others):
    pattern = rf"Rank {rank} did not answer.*\nRanks {others} wait for it in"
    process, stderr = freezing(rank, freeze, pattern)
    report = reports(pattern, stderr)[0]
    assert f"(host {socket.gethostname()}, process {process}): it is frozen, or gone." in report
    assert "The job is moving again" in stderr.partition(report)[2]


def test_when_the_stores_host_is_stopped_each_rank_says_where_it_is():
    patterns = [rf"on rank {n} for .* in epoch 0.*\nRank {n} waits in: .*\nThe store does not answer" for n in (1, 2)]
    _, stderr = freezing(0, stop_this_process, *patterns)
    for rank, pattern in enumerate(patterns, 1):
        assert f"Rank {rank} is moving again" in stderr.partition(reports(pattern, stderr)[0])[2]


def test_a_loop_that_polls_is_a_stall_on_one_rank_too():
    class Polls(Model):
        def on_train_start(self):
            while not reports(r"Rank 0 is in: .* in on_train_start\n$"):
                threading.Event().wait(0.01)

    def fit():
        make_trainer().fit(Polls())
        return reports("on_train_start")

    assert len(run_on_tcp(1, fit)[0]) == 1


def test_on_a_device_a_line_is_not_blamed(hardware):
    class Stalls(Model):
        def on_train_start(self):
            if self.global_rank == 1:
                stall(r"in wait_until.*\nRank 0 waits for it in: +strategy.barrier")
            self.trainer.strategy.barrier()

    def fit():
        copy_stderr()
        hardware.trainer(dp.DistPlugStrategy(stall_after=STALL_AFTER), max_steps=1).fit(Stalls())
        return reports("in wait_until")[-1]

    report, on_device = hardware.run(2, fit)[1], hardware.name != "cpu"
    assert ("Rank 1 has got as far as:" if on_device else "Rank 1 is in:") in report
    assert ("may only be where the host waits" in report) == on_device
