"""A step's logged values are reduced in Python on CPU ranks, and by torch on a device. The two must agree."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

from lightning_distplug.training.logged import _reduced, _reduced_on_host


@pytest.mark.parametrize("reduction", ["mean", "sum", "max", "min"])
def test_the_host_reduces_as_the_device_does(reduction):
    draw = random.Random(0)
    for _ in range(500):
        values = [0.1, 0.1, 7.0, draw.gauss(0, 1), math.nan, math.inf, -math.inf][: draw.randint(1, 7)]
        weights = [0, 1, 3] if reduction == "mean" else [1]
        parts = [(draw.choice(values), draw.choice(weights)) for _ in range(draw.randint(1, 4))]
        on_device = _reduced(torch.tensor([*parts, (0, 0)], dtype=torch.float64), reduction)  # one rank did not log
        assert_close(_reduced_on_host(parts, reduction), on_device.item(), rtol=1e-12, atol=1e-12, equal_nan=True)


def test_equal_values_are_not_rounded():
    assert _reduced_on_host([(0.1, 3), (0.1, 3), (0.1, 1), (math.nan, 0)], "mean") == 0.1
