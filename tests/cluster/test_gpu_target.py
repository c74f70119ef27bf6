"""What `make test-gpu` does beside the tests: benchmarks on a single card, and the summary."""

import os
import sys
import types
from unittest import mock

import pytest
import torch

from benchmarks import __main__ as benchmarks
from benchmarks import training
from benchmarks.measure import Machine
from benchmarks.summary import summary
from tests.hardware import only
from tests.ranks import run_ranks


@pytest.mark.parametrize(
    ("devices", "cards", "expected"), [("cuda", 1, [0, 0]), ("cuda:2", 4, [2, 2]), ("3,1", 4, [3, 1])]
)
def test_ranks_share_a_card_only_if_there_are_too_few(devices, cards, expected):
    def place():
        chosen = []
        fakes = {"is_available": lambda: True, "device_count": lambda: cards, "set_device": chosen.append}
        with mock.patch.multiple(torch.cuda, **fakes):
            machine = Machine(devices if "cuda" in devices else f"cuda:{devices}")
            assert machine.rank_counts([2, 4, 8]) == [2]
            for rank in range(2):
                machine.hardware._prepare(rank, 2)
            assert chosen == expected == [each.index for each in machine.accelerator.get_parallel_devices([0, 1])]
        return "NCCL_HOSTID" in os.environ, machine.shares_a_card

    assert run_ranks(1, place, backend=None) == [(len(set(expected)) == 1,) * 2]


@only("sim")
def test_the_training_benchmark_runs_two_ranks_on_one_device(hardware):
    machine = Machine("sim")
    for found in machine.run(2, training.uneven_runs, machine, [1, 2], 1):
        assert found["ours error"] < 1e-5


REPORT = """<testsuites><testsuite>
<testcase classname="tests.a" name="passes"/><testcase classname="tests.a" name="skips"><skipped/></testcase>{}
</testsuite></testsuites>"""
FAILED = """<testcase classname="tests.b" name="fails"><failure message="RankFailure: rank 1 ended
Traceback (most recent call last):&#10;RuntimeError: NCCL said no&#10;a warning at exit"/></testcase>"""


def test_the_summary_has_the_failures_and_the_figures_of_the_rest(tmp_path, monkeypatch):
    def benchmark(**sections):
        for name, run in sections.items():
            monkeypatch.setitem(sys.modules, f"benchmarks.{name}", types.SimpleNamespace(run=run))
        monkeypatch.setattr(sys, "argv", ["benchmarks", "--out", str(tmp_path), "--only", *sections])
        benchmarks.main()

    assert summary(tmp_path)[1] is False
    with pytest.raises(SystemExit, match="stalls"):
        benchmark(stalls=lambda *_: 1 / 0, training=lambda *_: "Steps:\n\n| ours |\n| 1.5x |\n\n| detail |")
    (tmp_path / "tests.xml").write_text(REPORT.format(FAILED * 12))
    text, has_passed = summary(tmp_path)
    assert not has_passed
    assert text.splitlines()[1:5] == [
        "Tests: 1 passed, 12 failed, 1 skipped.",
        "Benchmarks: 1 ran, 1 failed.",
        "- benchmark stalls: ZeroDivisionError: division by zero",
        "- tests.b::fails: RuntimeError: NCCL said no",
    ]
    assert "- and 3 more" in text
    assert text.endswith("Training\n| ours |\n| 1.5x |")

    benchmark(stalls=lambda *_: "fine")
    (tmp_path / "tests.xml").write_text(REPORT.format(""))
    assert summary(tmp_path)[1] is True
