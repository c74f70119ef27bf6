import os
from unittest import mock

import hypothesis
import pytest
import torch
import torch.distributed as dist

from tests.hardware import hardware  # noqa: F401

collect_ignore = ["simgpu"]  # importing it would load the simulated device into this process

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)  # the other cores run ranks


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Keep a test's files, environment variables and process group from reaching the next."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield
    leaked = dist.is_initialized()
    if leaked:
        dist.destroy_process_group()
    assert not leaked, "the test left a process group behind"
