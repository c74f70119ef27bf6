"""The `hardware` fixture: one test runs on the CPU (gloo), the simulated device (simccl) and CUDA (NCCL).

    def test_a_fit(hardware):
        def fit():  # on each rank
            hardware.trainer(strategy="distplug", max_epochs=1).fit(Model())
            with hardware.costs() as costs:
                result = dp.gather(torch.ones(2, device=hardware.device))
            if hardware.simulated:
                assert costs.host_syncs == 0
            return result  # tensors come back on the CPU

        results = hardware.run(2, fit)

`@only("sim")` narrows a test to some kinds, and `-k sim` picks one. Fixtures of module scope may use `hardware`.
Everything but `run`, `run_unconnected`, `name`, `backend` and `simulated` is for use on a rank.
"""

import importlib
import os
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

from tests.commands import free_port
from tests.ranks import QUIET, run_ranks
from tests.simgpu.build import build


@dataclass
class Costs:
    """What a block cost this rank. Only the simulated device counts; elsewhere the fields stay `None`."""

    host_syncs: int | None = None  # .item(), .tolist(), blocking copies, ops whose result's size depends on the data
    allocated_bytes: int | None = None  # on the device; freeing does not reduce it
    calls: list | None = None  # on the device's backend, each with `op`, `bytes_in`, `group_size` and `peer`


class Hardware:
    """The CPU, and the base of the other kinds."""

    name = "cpu"
    backend = "gloo"
    simulated = False

    def run(self, ranks, function, *args, **kwargs):
        """`run_ranks` on this hardware. `backend=` replaces its own, as in `"cpu:gloo,sim:simccl"`."""
        return run_ranks(ranks, function, *args, **{"backend": self.backend, "prepare": self._prepare, **kwargs})

    def run_unconnected(self, ranks, function, *args, **kwargs):
        """Start ranks as a launcher does. Their Trainer then makes the process group, and binds it to the device."""
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}

        def prepare(rank, ranks):
            os.environ.update(shared, LOCAL_RANK=str(rank))
            self._prepare(rank, ranks)

        def then_meet():
            result = function(*args, **kwargs)
            # Rank 0 has the store, and leaving early would close connections that a slower rank still reads from.
            Path(f"done{os.environ['LOCAL_RANK']}").touch()
            while not all(Path(f"done{rank}").exists() for rank in range(ranks)):
                time.sleep(0.01)
            return result

        return self.run(ranks, then_meet, backend=None, prepare=prepare)

    @property
    def device(self):
        return torch.device("cpu")

    def trainer_args(self, lightning=pl):
        """Return the arguments of a quiet Trainer on all ranks. `lightning` may be `pytorch_lightning`."""
        ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
        return {"accelerator": self.accelerator(lightning), "devices": ranks, **QUIET}

    def trainer(self, strategy="distplug", lightning=pl, **options):
        return lightning.Trainer(**{**self.trainer_args(lightning), "strategy": strategy, **options})

    def totals(self):
        """Return this rank's costs so far, for a span that is not one block, such as between two hooks."""
        return Costs()

    @contextmanager
    def costs(self):
        """Yield a `Costs`, which is filled in when the block ends."""
        costs, before = Costs(), self.totals()
        yield costs
        if self.simulated:
            after = self.totals()
            costs.host_syncs = after.host_syncs - before.host_syncs
            costs.allocated_bytes = after.allocated_bytes - before.allocated_bytes
            costs.calls = after.calls[len(before.calls) :]

    def _prepare(self, rank, ranks):
        pass

    def accelerator(self, lightning=pl):
        return "cpu"


class Simulated(Hardware):
    name = "sim"
    backend = "simccl"
    simulated = True

    @property
    def device(self):
        return torch.device("sim", 0)

    def totals(self):
        from tests.simgpu import backend, device

        return Costs(device.host_syncs(), device.allocated_bytes(), list(backend.calls))

    def _prepare(self, rank, ranks):
        for module in ("device", "backend", "batch_norm"):
            importlib.import_module(f"tests.simgpu.{module}")

    def accelerator(self, lightning=pl):
        from tests.simgpu.accelerator import sim_accelerator

        return sim_accelerator(lightning)()


class Cuda(Hardware):
    """Ranks take the GPUs in turn, and share them if there are too few. `cards` are their indices; by default, all."""

    name = "cuda"
    backend = "nccl"

    def __init__(self, cards=None):
        self.cards = cards or list(range(torch.cuda.device_count()))

    def run(self, ranks, function, *args, **kwargs):
        return super().run(ranks, function, *args, **{"deadline": 240, **kwargs})

    @property
    def device(self):
        return torch.device("cuda", torch.cuda.current_device())

    def _prepare(self, rank, ranks):
        if ranks > len(self.cards):
            # NCCL refuses two ranks on one GPU unless it takes them for two hosts.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(self.cards[rank % len(self.cards)])
        torch.backends.cudnn.allow_tf32 = False  # results are compared with the CPU's

    def accelerator(self, lightning=pl):
        class SharedGPUs(lightning.accelerators.CUDAAccelerator):
            @staticmethod
            def parse_devices(devices):
                return list(range(devices))

            @staticmethod
            def get_parallel_devices(devices):
                return [torch.device("cuda", self.cards[index % len(self.cards)]) for index in devices]

        return SharedGPUs()


_KINDS = {kind.name: kind for kind in (Hardware, Simulated, Cuda)}


def _parameters(names, exhaustive=None):
    return [
        pytest.param(
            name, marks=[pytest.mark.cuda] * (name == "cuda") + [pytest.mark.exhaustive] * (name == exhaustive)
        )
        for name in names
    ]


def exhaustive_on(name):
    """Run a costly test on all kinds of hardware, but on this kind only in `make test-all`."""
    return pytest.mark.parametrize("hardware", _parameters(_KINDS, exhaustive=name), indirect=True, scope="module")


def only(*names):
    """Run a test on these kinds of hardware alone."""
    return pytest.mark.parametrize("hardware", _parameters(names), indirect=True, scope="module")


@pytest.fixture(scope="module", params=_parameters(_KINDS))
def hardware(request):
    if request.param == "sim" and (problem := build()):
        give_up = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
        give_up(f"no simulated device: {problem}")
    return _KINDS[request.param]()
