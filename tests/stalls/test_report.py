"""The wording, and many ranks on one real store."""

import random
import re
import threading

import pytest
import torch.distributed as dist

from benchmarks.stalls import report_on_simulated_ranks
from lightning_distplug.stalls.inquiry import Answer, StoreClient
from lightning_distplug.stalls.places import FETCHING, RUNNING, WAITING, Place
from lightning_distplug.stalls.report import job_report
from tests.ranks import run_ranks

WHEN = "epoch 3, training step 412"
BACKWARD = Place(WAITING, "model.py:40 in training_step", WHEN, "the backward pass")


def fits_one_screen(report):
    return sum(-(-len(line) // 120) for line in report.splitlines()) <= 24


def test_the_odd_ranks_come_first():
    answers = {rank: Answer("node-a", rank, BACKWARD) for rank in range(8)}
    answers[2] = Answer("node-a", 2, Place(FETCHING, "data.py:88 in read_from_slow_disk", WHEN))
    answers[5] = Answer("node-b", 4711)
    assert job_report(120.2, answers).splitlines() == [
        "No progress for 120 s, in epoch 3, training step 412.",
        "Rank 2 is fetching a batch:            data.py:88 in read_from_slow_disk",
        "Rank 5 did not answer (host node-b, process 4711): it is frozen, or gone.",
        "Ranks 0-1, 3-4, 6-7 wait for them in:  the backward pass, model.py:40 in training_step",
    ]


def test_one_call_in_different_steps_is_a_mismatch_and_in_the_same_step_is_not():
    answers = {rank: Answer("node", rank, BACKWARD) for rank in range(3)}
    assert "All ranks wait in the same place" in job_report(120, answers)
    answers[1] = Answer("node", 1, BACKWARD._replace(when="epoch 4, training step 0"))
    report = job_report(120, answers)
    assert "Ranks 0, 2 wait in:  the backward pass, model.py:40 in training_step (epoch 3, training step 412)" in report
    assert "different collectives" in report


def random_answer(rng):
    lines = "a_long_module.py:{0} in a_long_function, from another.py:{0} in a_hook".format(rng.randrange(999))
    place = Place(rng.choice([FETCHING, RUNNING, WAITING]), lines, rng.choice([WHEN, "epoch 4"]), on_device=True)
    host = f"node-{rng.randrange(9)}"
    return rng.choice([Answer(), Answer(host, 7), Answer(host, 7, left=True), *[Answer(host, 7, place)] * 5])


@pytest.mark.parametrize("seed", range(30))
def test_any_job_fits_on_one_screen_and_each_rank_is_counted_once(seed):
    rng = random.Random(seed)
    kinds = [random_answer(rng) for _ in range(1 + seed**2)]
    answers = {rank: rng.choice(kinds) for rank in range(1023)} | {1023: Answer(place=BACKWARD)}
    report = job_report(120, answers)
    assert fits_one_screen(report)
    counted = sum(map(int, re.findall(r"(\d+) more ranks", report)))
    for runs, total in re.findall(r"(?m)^Ranks? ([\d, -]+)(?:\.\.\. \((\d+) in all)?", report):
        listed = sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", runs))
        counted += int(total or listed)
    assert counted == 1024


@pytest.mark.slow
def test_a_report_on_1024_ranks():
    ((report, _),) = run_ranks(1, report_on_simulated_ranks, 1024, backend=None)
    assert fits_one_screen(report)
    assert "Rank 2 is fetching a batch" in report
    assert "Rank 5 did not answer" in report
    assert "Ranks 0-1, 3-4, 6-1023 wait for them in:" in report


def test_of_ranks_that_ask_at_once_one_does():
    store, stop = dist.HashStore(), threading.Event()
    exchanges = [StoreClient(store, rank, 3, stop) for rank in range(3)]
    stop.set()  # so that nobody waits for answers
    assert [exchange.ask("") is None for exchange in exchanges] == [False, True, True]
    assert exchanges[1].ask(exchanges[1].last_question) is not None  # the first has not asked since
