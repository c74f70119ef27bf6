import pytest
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_distplug import determine_root_gpu_device, parse_gpu_ids, parse_tpu_cores
from tests.devices.machines import pretend


@pytest.mark.parametrize(
    ("gpus", "indices"),
    [
        (None, None),
        (0, None),
        (-1, [0, 1, 2, 3]),
        (" -1", [0, 1, 2, 3]),
        (3, [0, 1, 2]),
        ("3", [3]),
        ("0", [0]),
        ("1, 3,", [1, 3]),
        ([2, 0], [2, 0]),
        ((1, 3), [1, 3]),
    ],
)
def test_gpu_ids(gpus, indices, monkeypatch):
    pretend(monkeypatch, cuda=4)
    assert parse_gpu_ids(gpus) == indices


@pytest.mark.parametrize(
    "gpus", [True, False, 0.0, 1.5, {0}, [], "", [None], ["0"], [True], [-1], -2, [0, 0], "one", 5, "4", [0, 4], 10**12]
)
def test_bad_or_absent_gpus(gpus, monkeypatch):
    pretend(monkeypatch, cuda=4)
    with pytest.raises(MisconfigurationException, match=r"^gpus="):
        parse_gpu_ids(gpus)


@pytest.mark.parametrize("gpus", [-1, "-1", 1, [0]])
def test_gpus_on_a_machine_without_any(gpus, monkeypatch):
    pretend(monkeypatch)
    with pytest.raises(MisconfigurationException, match="no GPU"):
        parse_gpu_ids(gpus)


@pytest.mark.parametrize(
    ("cores", "meaning"), [(1, 1), (8, 8), ("1", 1), (" 8", 8), ([1], [1]), ([8], [8]), ("5", [5]), ("1,", [1])]
)
def test_tpu_cores_need_a_tpu(cores, meaning, monkeypatch):
    pretend(monkeypatch, tpu=8)
    assert parse_tpu_cores(cores) == meaning
    pretend(monkeypatch)
    assert parse_tpu_cores(None) is None
    with pytest.raises(MisconfigurationException, match="no TPU"):
        parse_tpu_cores(cores)


@pytest.mark.parametrize("cores", [0, 2, -1, True, 1.0, [], [0], [9], [1, 2], "1,2", "all"])
def test_bad_tpu_cores(cores, monkeypatch):
    pretend(monkeypatch, tpu=8)
    with pytest.raises(MisconfigurationException, match=r"^tpu_cores="):
        parse_tpu_cores(cores)


def test_root_gpu():
    assert determine_root_gpu_device([2, 0]) == 2
    assert determine_root_gpu_device(None) is None
    with pytest.raises(TypeError, match="must be a list"):
        determine_root_gpu_device(2)
    with pytest.raises(MisconfigurationException, match="empty"):
        determine_root_gpu_device([])
