"""One rank's work and memory, counted as the benchmark of many ranks counts them."""

import pytest
import torch

from benchmarks import scaling
from tests.ranks import run_ranks


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch may have no all-gather of meta tensors")
def test_merging_a_steps_values_takes_as_many_operations_on_any_number_of_ranks():
    ((few, many),) = run_ranks(1, lambda: [scaling.merging_operations(ranks) for ranks in (8, 1024)], backend=None)
    assert few == many < 25 * scaling.LOGGED_KEYS


def test_an_evaluation_by_lengths_takes_few_bytes_for_each_sample():
    samples = 500_000
    assert max(run_ranks(2, scaling.planning_bytes, samples)) < 21.6 * samples  # a fifth of what lists of indices take
