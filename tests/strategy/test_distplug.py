import datetime
import os
import pickle
import socket
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.nn.parallel import DistributedDataParallel

from lightning_distplug import DistPlugStrategy, DistPlugTrainer
from tests.commands import free_port
from tests.devices.machines import placed, pretend
from tests.ranks import QUIET, run_ranks

ENDINGS = ["", "_spawn", "_fork", "_notebook"]


@pytest.fixture(autouse=True)
def lightnings_global_rank(monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 0)


class CountsRanks(BoringModel):
    def on_train_end(self):
        ranks = self.all_gather(torch.tensor(self.global_rank)).flatten().tolist()
        self.trainer.callback_metrics["ranks"] = torch.tensor(ranks)


@pytest.mark.parametrize("name", ["distplug", "distplug_exact"])
@pytest.mark.parametrize("launcher", ENDINGS)
@pytest.mark.parametrize("unused", ["", "_find_unused_parameters_true"])
def test_each_registered_name_mirrors_lightnings_own(name, launcher, unused):
    ours = pl.Trainer(accelerator="cpu", devices=2, strategy=f"{name}{launcher}{unused}", **QUIET).strategy
    stock = StrategyRegistry.get(f"ddp{launcher}{unused}")
    assert type(ours) is DistPlugStrategy
    assert (ours._start_method, ours._ddp_kwargs) == (stock._start_method, stock._ddp_kwargs)
    assert type(stock) is DDPStrategy
    options = ours.exact_train, ours.exact_predict, ours.shard_streams, ours.eval_batches
    assert options == ((False, False, None, "auto") if name == "distplug" else (True, True, True, "whole"))


def test_ddp_is_built_on_the_stream_that_runs_the_steps():
    """There is no CUDA here, so its streams are mocks, and DDP is not told of the device that Lightning names."""

    class Unfreezes(BoringModel):
        def __init__(self):
            super().__init__()
            self.layer.bias.requires_grad_(False)

        def on_train_batch_start(self, *_):
            self.unfreeze()

    def builds_on_side_stream(strategy):
        builds, build, side_stream = [], DistributedDataParallel.__init__, mock.MagicMock()

        def build_on_cpu(ddp, module, device_ids, **options):
            builds.append((device_ids, side_stream.__enter__.call_count > side_stream.__exit__.call_count))
            build(ddp, module, **options)

        with (
            mock.patch.object(DistributedDataParallel, "__init__", build_on_cpu),
            mock.patch.object(DDPStrategy, "determine_ddp_device_ids", return_value=[3]),
            mock.patch.multiple(torch.cuda, Stream=mock.Mock(), stream=lambda _: side_stream),
        ):
            limits = {"max_steps": 3, "limit_val_batches": 0}
            pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, **limits, **QUIET).fit(Unfreezes())
        return builds

    for ours, stock in run_ranks(2, lambda: [*map(builds_on_side_stream, ["distplug", "ddp"])]):
        assert ours == [([3], False)] * 2
        assert stock == [([3], True)]  # once Lightning fixes this, our override of `_setup_model` can go


@pytest.mark.parametrize("trainer_class", [pl.Trainer, DistPlugTrainer])
@pytest.mark.parametrize(
    ("gpus", "devices", "arguments", "expected"),
    [
        (0, "3xcpu", {}, ["cpu"] * 3),
        (4, "3xcpu", {}, ["cpu"] * 3),
        (4, "3xcpu", {"accelerator": "cpu", "devices": 3}, ["cpu"] * 3),
        (4, 3, {"accelerator": "cpu"}, ["cpu"] * 3),
        (0, "3", {}, ["cpu"] * 3),
        (4, 2, {}, ["cuda:0", "cuda:1"]),
        (4, "cuda:3,1", {}, ["cuda:3", "cuda:1"]),
        (4, "cuda:3,1", {"accelerator": "gpu", "devices": 2}, ["cuda:3", "cuda:1"]),
        (4, "3,1", {"devices": [3, 1]}, ["cuda:3", "cuda:1"]),
        (2, "cuda", {"devices": -1}, ["cuda:0", "cuda:1"]),
        (4, None, {"devices": [2]}, ["cuda:2"]),
        (0, "auto", {"devices": 2}, ["cpu"] * 2),
    ],
)
def test_placement(trainer_class, gpus, devices, arguments, expected, monkeypatch):
    pretend(monkeypatch, cuda=gpus)
    trainer = trainer_class(strategy=DistPlugStrategy(devices), **arguments, **QUIET)
    assert placed(trainer) == expected
    assert trainer.world_size == trainer.strategy.launcher.num_processes == len(expected)
    assert isinstance(trainer.accelerator, CPUAccelerator) == (expected[0] == "cpu")


@pytest.mark.parametrize("trainer_class", [pl.Trainer, DistPlugTrainer])
@pytest.mark.parametrize(
    ("devices", "arguments", "advice"),
    [
        ("3xcpu", {"devices": 2}, "devices=2 contradicts the strategy's devices, '3xcpu'"),
        ("3xcpu", {"devices": 1}, "devices=1 contradicts"),  # what "auto" also comes to on the CPU
        ("cuda:0,1", {"devices": 4}, "devices=4 contradicts"),  # and on these GPUs
        ("cuda:0,1", {"devices": -1}, "contradicts"),
        ("cuda:0,1", {"devices": [1, 0]}, "contradicts the strategy's devices, 'cuda:0,1'"),
        (3, {"devices": 2}, "contradicts"),
        ("3xcpu", {"accelerator": "cuda"}, "accelerator"),
        ("cuda:0", {"accelerator": "cpu"}, "accelerator"),
        ([0, 1], {"accelerator": "cpu"}, "'2xcpu'"),
        ("a/2xcpu,b/2xcpu", {"num_nodes": 3}, "num_nodes=3 contradicts"),
        ("a/2xcpu", {"num_nodes": 2}, "num_nodes=2 contradicts"),
        ("cuda:4", {}, "has only cuda:0-3"),
        (5, {}, "has only cuda:0-3"),
        ("tpu", {}, "cannot run on TPUs"),
    ],
)
def test_contradictions_are_refused(trainer_class, devices, arguments, advice, monkeypatch):
    pretend(monkeypatch, cuda=4, host="a")
    with pytest.raises(MisconfigurationException, match=advice):
        trainer_class(strategy=DistPlugStrategy(devices), **arguments, **QUIET)


def test_takes_what_ddp_takes(monkeypatch):
    pretend(monkeypatch, cuda=4)
    minute = datetime.timedelta(minutes=1)
    strategy = DistPlugStrategy("2xcpu", accelerator=CPUAccelerator(), timeout=minute, bucket_cap_mb=1)
    assert placed(pl.Trainer(strategy=strategy, **QUIET)) == ["cpu"] * 2
    assert (strategy._timeout, strategy._ddp_kwargs) == (minute, {"bucket_cap_mb": 1})

    one_card = [torch.device("cuda", 0)] * 2
    assert placed(pl.Trainer(strategy=DistPlugStrategy(parallel_devices=one_card), **QUIET)) == ["cuda:0"] * 2
    with pytest.raises(ValueError, match="contradicts"):
        pl.Trainer(strategy=DistPlugStrategy(parallel_devices=one_card), devices=3, **QUIET)
    with pytest.raises(ValueError, match="both given"):
        DistPlugStrategy("cuda:0,1", parallel_devices=one_card)


@pytest.mark.parametrize("trainer_class", [pl.Trainer, DistPlugTrainer])
@pytest.mark.parametrize("strategy", ["ddp", *(f"distplug{ending}" for ending in ENDINGS)])
@pytest.mark.parametrize("accelerator", ["auto", "mps", "gpu"])
def test_mps_is_refused_as_under_stock_ddp(trainer_class, strategy, accelerator, monkeypatch):
    pretend(monkeypatch, mps=True)
    with pytest.raises(ValueError, match=r"MPS accelerator.*accelerator='cpu'"):
        trainer_class(strategy=strategy, accelerator=accelerator, **QUIET)


def test_cpu_ranks_on_a_mac(monkeypatch):
    pretend(monkeypatch, mps=True)
    assert DistPlugTrainer(strategy=DistPlugStrategy("3xcpu"), **QUIET).world_size == 3
    assert DistPlugTrainer(strategy="distplug", devices="3xcpu", **QUIET).world_size == 3
    assert pl.Trainer(strategy=DistPlugStrategy("3xcpu"), accelerator="cpu", **QUIET).world_size == 3
    with pytest.raises(ValueError, match="MPS accelerator"):
        DistPlugStrategy("mps")


def test_survives_pickling():
    trainer = pl.Trainer(strategy=DistPlugStrategy("3xcpu", start_method="spawn"), **QUIET)
    copy = pickle.loads(pickle.dumps(trainer))
    copy.strategy.set_world_ranks()
    assert (copy.world_size, placed(copy)) == (3, ["cpu"] * 3)


def fit(build):
    trainer = build(max_steps=2, limit_val_batches=0, **QUIET)
    trainer.fit(CountsRanks())
    return trainer.callback_metrics["ranks"].tolist()


@pytest.mark.parametrize("count", [1, 3])
def test_runs_on_the_ranks_that_it_names(count):
    def build(**flags):
        return pl.Trainer(strategy=DistPlugStrategy(f"{count}xcpu", start_method="fork"), **flags)

    assert run_ranks(1, fit, build, backend=None) == [list(range(count))]


HOSTS = "localhost/2xcpu,second/2xcpu"
WITH_HOSTS = [
    lambda **flags: pl.Trainer(strategy=DistPlugStrategy(HOSTS, start_method="fork"), **flags),
    lambda **flags: DistPlugTrainer(devices=HOSTS, strategy="ddp_fork", **flags),
]


@pytest.mark.parametrize("build", WITH_HOSTS)
def test_two_hosts_started_by_hand_find_each_other(build):
    port = free_port()

    def start_host():
        try:
            os.mkdir("first")
            name = "localhost"
        except FileExistsError:
            name = "second"
        os.environ["MASTER_PORT"] = str(port)
        with mock.patch.object(socket, "gethostname", lambda: name):
            return fit(build)

    assert run_ranks(2, start_host, backend=None) == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize("build", WITH_HOSTS)
def test_a_launchers_variables_outrank_the_order_of_hosts(build, monkeypatch):
    pretend(monkeypatch, host="second")
    assert build(**QUIET).global_rank == 2
    os.environ.update(NODE_RANK="0", MASTER_ADDR="127.0.0.1")
    trainer = build(**QUIET)
    assert (trainer.global_rank, trainer.num_nodes) == (0, 2)
    assert trainer.strategy.cluster_environment.main_address == "127.0.0.1"
    os.environ.update(TORCHELASTIC_RUN_ID="job", RANK="3", LOCAL_RANK="1", WORLD_SIZE="4")
    assert type(build(**QUIET).strategy.cluster_environment) is TorchElasticEnvironment
