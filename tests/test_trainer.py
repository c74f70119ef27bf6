import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import DDPStrategy

from lightning_distplug import DistPlugStrategy, DistPlugTrainer
from tests.devices.machines import placed, pretend
from tests.ranks import QUIET, run_ranks


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"devices": "cuda:2"}, ["cuda:2"]),
        ({"devices": torch.device("cuda", 1)}, ["cuda:1"]),
        ({"devices": "GPU: 1-2", "accelerator": " GPU "}, ["cuda:1", "cuda:2"]),
        ({"devices": "rank:1/cuda:0,rank:0/cuda:2"}, ["cuda:2", "cuda:0"]),
        ({"devices": "cuda"}, ["cuda:0", "cuda:1", "cuda:2"]),
        ({"devices": "cpu"}, ["cpu"]),
        ({"devices": "2xcpu", "strategy": " DistPlug "}, ["cpu"] * 2),
        ({"devices": "2xcpu", "accelerator": CPUAccelerator()}, ["cpu"] * 2),
        ({"devices": "2xcpu", "strategy": DDPStrategy(accelerator=CPUAccelerator())}, ["cpu"] * 2),
    ],
)
def test_device_strings(arguments, expected, monkeypatch):
    pretend(monkeypatch, cuda=3)
    assert placed(DistPlugTrainer(**arguments, **QUIET)) == expected


@pytest.mark.parametrize("machine", [{}, {"cuda": 3}, {"mps": True}], ids=str)
@pytest.mark.parametrize("accelerator", ["auto", "cpu", "gpu", "cuda", "mps"])
def test_does_what_a_stock_trainer_does(machine, accelerator, monkeypatch):
    pretend(monkeypatch, **machine)

    def outcome(trainer_class, devices):
        try:
            trainer = trainer_class(accelerator=accelerator, devices=devices, **QUIET)
        except Exception:
            return "refused"
        return placed(trainer), type(trainer.strategy), type(trainer.accelerator)

    for devices in ["auto", 1, 2, " 2 ", -1, "-1", "0,", "2, 1", [0], (2, 0), 0, 4]:
        assert outcome(DistPlugTrainer, devices) == outcome(pl.Trainer, devices), devices


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"devices": "cuda:0", "accelerator": "cpu"}, "contradicts accelerator='cpu'"),
        ({"devices": "cuda:0", "accelerator": CPUAccelerator()}, "contradicts accelerator='cpu'"),
        ({"devices": "cuda:3"}, "has only cuda:0-2"),
        ({"devices": "2xgpu", "strategy": DistPlugStrategy("2xcpu")}, "contradicts the strategy's devices, '2xcpu'"),
        ({"devices": "3xcpu", "strategy": DDPStrategy(parallel_devices=[torch.device("cpu")])}, "contradicts"),
        ({"devices": "a/cpu,b/cpu", "num_nodes": 4}, "num_nodes=4 contradicts"),
        ({"strategy": "distplug-spawn"}, "Did you mean 'distplug_spawn'"),
        ({"accelerator": "cdua"}, "Did you mean 'cuda'"),
    ],
)
def test_refusals(arguments, advice, monkeypatch):
    pretend(monkeypatch, cuda=3, host="a")
    with pytest.raises(ValueError, match=advice):
        DistPlugTrainer(**arguments, **QUIET)


def test_a_third_partys_accelerator_reads_devices_itself():
    class Slots(Accelerator):
        setup_device = teardown = auto_device_count = None
        is_available = staticmethod(lambda: True)
        name = staticmethod(lambda: "slots")
        parse_devices = staticmethod(lambda devices: devices.split("+"))
        get_parallel_devices = staticmethod(lambda slots: [torch.device("meta")] * len(slots))

    trainer = DistPlugTrainer(accelerator=Slots(), devices="left+right", strategy="distplug", **QUIET)
    assert placed(trainer) == ["meta"] * 2


def test_fits_on_two_ranks():
    def fit():
        trainer = DistPlugTrainer(devices="2xcpu", strategy="distplug", max_steps=2, limit_val_batches=0, **QUIET)
        trainer.fit(BoringModel())
        return trainer.global_rank, trainer.world_size, trainer.global_step

    assert run_ranks(2, fit) == [(0, 2, 2), (1, 2, 2)]
