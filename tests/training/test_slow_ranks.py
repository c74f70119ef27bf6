"""A rank that keeps the others waiting in every step is named once. The judgement is tested on given times."""

import random
import socket
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from lightning_distplug.compat.backward_end import at_end_of_backward
from lightning_distplug.training.pace.slow_ranks import SlowRankJudge, describe, steady_times
from lightning_distplug.training.pace.stopwatch import COMPUTING, LOADING, WAITING, Stopwatch, Times
from tests.hardware import only
from tests.marks import exhaustive
from tests.ranks import run_ranks
from tests.training.support import ROWS, Model, make_trainer


def verdicts(seconds, ranks=3, stretches=1):
    """`seconds(rank, number)` gives a rank's loading, computing and work in the timed step of that number."""
    judge, found = SlowRankJudge(steps_in_stretch=50, loading_alone_counts=True), []
    for start in range(0, 10 * stretches, 10):
        steps = [[seconds(rank, number) for rank in range(ranks)] for number in range(start, start + 10)]
        timed = [
            [Times(load, compute, max(a + b for a, b, _ in step), work) for load, compute, work in step]
            for step in steps
        ]
        found.append(judge.judge([steady_times(own) for own in zip(*timed, strict=True)]))
    return found


@pytest.mark.parametrize(
    ("seconds", "ranks", "rank", "is_loading"),
    [
        (lambda rank, _: (0.001, 0.01 + 0.15 * (rank == 2), 1), 3, 2, False),
        (lambda rank, _: (0.001 + 0.15 * (rank == 0), 0.01, 1), 2, 0, True),
        (lambda rank, number: (0.6 * (rank == 1 and number % 4 == 0), 0.01, 1), 3, 1, True),  # four workers' bursts
        (lambda rank, _: (0.15, 0.01, 1) if rank == 1 else (0, 0.16, 1), 3, 1, True),  # the others wait in a gather
        (lambda rank, _: (0, 0.2 + (0.2 + rank / 1e5) * (rank >= 1016), 1), 1024, 1023, False),  # a whole node
    ],
)
def test_a_slow_rank_is_found_in_the_first_stretch(seconds, ranks, rank, is_loading):
    (lag,) = verdicts(seconds, ranks)
    assert (lag.rank, lag.is_loading) == (rank, is_loading)


def test_the_report_says_where_how_much_and_why():
    (lag,) = verdicts(lambda rank, _: (0.01, 0.04 + 0.15 * rank, 1), ranks=2)
    for part in ("Rank 1 on host node-b", "about 150 ms", "4.0 times as long", "goes to computing"):
        assert part in describe(lag, "node-b")


def test_a_small_lag_is_reported_once_it_has_added_up():
    found = verdicts(lambda rank, _: (0, 0.01 + 0.025 * (rank == 1), 1), stretches=3)
    assert [lag is not None for lag in found] == [False, False, True]


HEALTHY = {
    "a warm-up": lambda rank, number: (1, 9, 1) if rank and number < 5 else (0, 0.1, 1),
    "one long wait for the disk": lambda rank, number: (30 * (rank == 1 and number % 10 == 7), 0.1, 1),
    "rank 0's progress bar": lambda rank, _: (0, 0.002 + 0.003 * (rank == 0), 1),
    "a small part of a step": lambda rank, _: (0, 2 + 0.3 * (rank == 1), 1),
    "more micro-batches": lambda rank, _: (0.1, 2, 2) if rank == 0 else (0.05, 1, 1),
    "stand-ins": lambda rank, _: (0.5, 0.1, 1) if rank == 0 else (0, 0.1, 0),
    "ranks that take turns on a core": lambda rank, number: (0, 0.02 + 0.02 * (number // 10 % 3 == rank), 1),
    "a busy machine": lambda rank, number: (0, 0.02 + random.Random(3 * number + rank).expovariate(20), 1),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_gets_no_report(name):
    assert verdicts(HEALTHY[name], stretches=40) == [None] * 40


class SlowRows:
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 120

    def __getitem__(self, index):
        time.sleep(self.seconds / 2)
        return ROWS[index]


class Slow(Model):
    """Has buffers, so that a fast rank waits in DDP's forward pass too."""

    def __init__(self, place):
        super().__init__(nn.BatchNorm1d(4))
        self.place = place

    def sleep_in(self, place):
        time.sleep(0.15 * (place == self.place))

    def on_train_batch_start(self, *_):
        self.sleep_in("a hook")

    def training_step(self, batch):
        self.sleep_in("the forward pass")
        loss = super().training_step(batch)
        loss.register_hook(lambda _: self.sleep_in("the backward pass"))
        return loss


@pytest.mark.parametrize(
    ("place", "slow_rank"),
    [
        pytest.param("the backward pass", 1, marks=pytest.mark.slow),
        ("the loader", 0),
        exhaustive("the forward pass", 0),
        exhaustive("a hook", 1),
        exhaustive("nowhere", 0),
    ],
)
def test_a_rank_that_adds_150_ms_to_each_step_is_named_within_60_steps(place, slow_rank):
    def reports():
        own = place if dist.get_rank() == slow_rank else None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make_trainer(max_steps=60).fit(Slow(own), DataLoader(SlowRows(0.15 * (own == "the loader")), 2))
        return [str(each.message) for each in caught if "is slow" in str(each.message)]

    first, second = run_ranks(2, reports)
    assert (len(first), second) == (place != "nowhere", [])
    for report in first:
        assert f"Rank {slow_rank} on host {socket.gethostname()}" in report
        assert f"goes to {'loading' if place == 'the loader' else 'computing'}" in report


def test_the_end_of_a_ranks_own_backward_pass_comes_before_ddps_wait():
    def check():
        net, order = nn.parallel.DistributedDataParallel(nn.Linear(1, 1)), []
        reduced = torch.futures.Future()

        def hook(state, bucket):
            order.append(bucket.buffer())
            return reduced

        net.register_comm_hook(None, hook)
        loss = net(torch.ones(1)).sum()
        with at_end_of_backward(loss, lambda: reduced.set_result(order[0])):  # DDP would wait for ever without it
            loss.backward()
        return len(order)

    assert run_ranks(1, check, deadline=60) == [1]


@only("sim", "cuda")
def test_a_devices_steps_are_timed_without_waiting_for_it(hardware):
    def check():
        stopwatch = Stopwatch(hardware.device)
        with hardware.costs() as costs:
            stopwatch.start()
            for activity in (LOADING, WAITING, COMPUTING):
                stopwatch.switch(activity)
                time.sleep(0.02)
            stopwatch.stop(7, work=1)
            found = list(stopwatch.read())
        torch.get_device_module(hardware.device).synchronize()
        ((number, times),) = found + list(stopwatch.read())
        assert not costs.host_syncs
        assert number == 7
        assert min(times.loading, times.computing, times.step - times.own) > 0.01

    hardware.run(1, check)
