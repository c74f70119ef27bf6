"""What counts as the same, and what `check` refuses before it starts a process."""

import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lightning_distplug as dp
from lightning_distplug.checking.comparison import Quantity, judge
from lightning_distplug.checking.report import Report, Row
from tests.check.modules import Regression


@settings(max_examples=25)
@given(st.integers(0, 99), st.integers(-8, 8), st.integers(1, 3), st.sampled_from("ab"))
def test_a_fault_is_found_in_its_step_and_tensor_at_any_scale_unless_noise_covers_it(seed, exponent, step, name):
    generator = torch.Generator().manual_seed(seed)

    def drawn():
        return torch.randn(200, generator=generator) * 10.0**exponent

    def off(by):
        return {piece: each + by * drawn() for piece, each in one.items()}

    def verdict(many, repeat):
        return judge(("gradients", ""), Quantity(one, ""), Quantity(many, ""), [Quantity(repeat, "")], 1e-4)

    one = {(at, each): drawn() for at in (1, 2, 3) for each in "ab"}
    faulty = {**off(1e-6), (step, name): one[step, name] * 1.01}
    assert verdict(off(1e-6), off(1e-6)).result == "same"
    assert verdict(faulty, off(1e-6))[:2] == ("DIFFERS", (step, name))
    assert verdict(off(0.1), off(0.1)).result == "noise"
    assert verdict({**one, (step, name): one[step, name] * torch.nan}, off(0.1)).result == "DIFFERS"


def test_a_key_with_a_line_break_keeps_to_its_row():
    report = Report("Title.", ["one"], [Row("a\nb", ["1"], "same")], findings=["It differs."])
    assert "'a\\nb'  1    same" in str(report).splitlines()
    assert not report and not report.passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": "cpu"}, "two or more"),
        ({"steps": 0}, "steps=0"),
        ({"stages": "train"}, "Choose one of 'fit'"),
        ({"deadline": None}, "deadline=None"),
        ({"stok": True}, "option 'stok'"),
        ({"val_dataloaders": [], "datamodule": object()}, "one or the other"),
        ({"val_dataloaders": threading.Lock()}, "Pass a function that makes"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dp.check(Regression(), **options)
