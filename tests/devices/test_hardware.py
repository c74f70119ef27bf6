import re

import pytest

from lightning_distplug import parse_devices
from tests.devices.machines import pretend


@pytest.mark.parametrize(
    ("machine", "typed", "accelerator", "devices"),
    [
        ({}, "4xcpu", "cpu", 4),
        ({}, 3, "auto", 3),
        ({"cuda": 2}, "3xcpu", "cpu", 3),
        ({"cuda": 4}, "cuda:3,1", "cuda", [3, 1]),
        ({"cuda": 4}, "cuda", "cuda", -1),
        ({"mps": True}, "mps", "mps", 1),
        ({"tpu": 8}, "tpu", "tpu", 8),
        ({"tpu": 8}, "tpu:7", "tpu", [7]),
    ],
)
def test_trainer_args(machine, typed, accelerator, devices, monkeypatch):
    pretend(monkeypatch, **machine)
    assert parse_devices(typed).trainer_args() == {"accelerator": accelerator, "devices": devices}


@pytest.mark.parametrize(
    ("machine", "typed", "advice"),
    [
        *(({}, typed, "no GPU or TPU") for typed in ("cuda", "cuda:0", "2xgpu", "mps", "tpu", "0,", [0, 1], -1)),
        ({"cuda": 2}, "cuda:1-2", "needs cuda:2, but this machine has only cuda:0-1"),
        ({"cuda": 1}, 2, "needs 2 cuda devices, but this machine has only cuda:0 "),
        ({"mps": True}, "gpu", "has only mps:0"),
        ({"mps": True}, 2, "cannot run several ranks"),
        ({"tpu": 8}, "4xtpu", "'8xtpu'"),
    ],
)
def test_absent_devices_are_refused_and_never_become_the_cpu(machine, typed, advice, monkeypatch):
    pretend(monkeypatch, **machine)
    with pytest.raises(ValueError, match=f"{re.escape(repr(typed))}.*{advice}"):
        parse_devices(typed).trainer_args()


@pytest.mark.parametrize("entries", [("4", "5"), ("GPU-8932f937-d72c", "MIG-1b2c/1/0")])
def test_indices_count_within_the_visible_devices(entries, monkeypatch):
    pretend(monkeypatch, cuda=2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(entries))
    assert parse_devices("cuda:1").trainer_args()["devices"] == [1]
    with pytest.raises(ValueError, match=f"CUDA_VISIBLE_DEVICES=.*cuda:0 is {entries[0]}, cuda:1 is {entries[1]}"):
        parse_devices("cuda:4").trainer_args()


def test_torchrun_may_show_each_process_one_gpu(monkeypatch):
    pretend(monkeypatch, cuda=1)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    assert parse_devices("4xgpu").trainer_args()["devices"] == 4
