"""Real stalls that last until they are reported, so that no test depends on the machine's speed."""

import os
import re
import sys
import threading
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import StrategyRegistry
from torch.utils.data import DataLoader

import lightning_distplug as dp
from lightning_distplug.collectives.group import name_ranks
from lightning_distplug.stalls import inquiry, watch
from tests.commands import free_port
from tests.ranks import QUIET, run_ranks

STALL_AFTER = 0.6
STDERR = Path("stderr")  # of all ranks


class Copying:
    def __init__(self, stream):
        self._stream = stream

    def write(self, text):
        with STDERR.open("a") as file:
            file.write(text)
        return self._stream.write(text)

    def __getattr__(self, name):
        return getattr(self._stream, name)


def copy_stderr():
    STDERR.touch()
    sys.stderr = Copying(sys.stderr)


def reports(pattern="", text=None):
    """A loaded machine may stall anywhere, so tests pick out the reports on their own stall."""
    text = STDERR.read_text() if text is None else text
    every = re.findall(r"(?m)^No progress.*\n(?:.+\n)*", text)
    return [report for report in every if re.search(pattern, report)]


def wait_until(condition):
    """Block on one line, as a read from a dead disk does."""

    def poll():
        while not condition():
            time.sleep(0.05)

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    thread.join()


def stall(pattern, times=1):
    wait_until(lambda: len(reports(pattern)) >= times)


def wait_less_for_answers():
    inquiry.PATIENCE = watch.PATIENCE = 0.75


def seconds(report):
    return int(re.search(r"for (\d+) s", report)[1])


def run_on_tcp(ranks, function, nodes=1, wait_for_all=True, via=None):
    """As `run_ranks`, but rank 0 hosts the store, as it does under Lightning's own launchers.

    The other ranks reach it at the port `via(port)`.
    """
    port = free_port()

    def prepare(rank, _):
        node, local_rank = divmod(rank, ranks // nodes)
        os.environ.update(
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(via(port) if via and rank else port),
            NODE_RANK=str(node),
            LOCAL_RANK=str(local_rank),
        )
        os.environ["RES_OPTIONS"] = "attempts:0"  # or torch asks the name server about each connection
        dist.init_process_group("gloo", rank=rank, world_size=ranks)
        copy_stderr()

    def main():
        result = function()
        Path(f"done{dist.get_rank()}").touch()
        wait_until(lambda: not wait_for_all or len(list(Path().glob("done*"))) == ranks)
        return result

    return run_ranks(ranks, main, backend=None, prepare=prepare)


def make_trainer(*callbacks, stall_after=STALL_AFTER, nodes=1, uneven_train=True, **flags):
    where = {"accelerator": "cpu", "devices": dist.get_world_size() // nodes, "num_nodes": nodes}
    strategy = dp.DistPlugStrategy(stall_after=stall_after, uneven_train=uneven_train)
    return pl.Trainer(strategy=strategy, callbacks=list(callbacks), **{"max_epochs": 1, **where, **QUIET, **flags})


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def train_dataloader(self):
        return DataLoader(torch.ones(24, 1), 2)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class LastRankStalls(pl.Callback):
    """For a job that names its strategy: this is built before the Trainer, which then finds a short `stall_after`."""

    def __init__(self):
        for name in StrategyRegistry:
            if name.startswith("distplug"):
                StrategyRegistry[name]["init_params"]["stall_after"] = STALL_AFTER

    def setup(self, trainer, module, stage):
        copy_stderr()

    def on_train_start(self, trainer, module):
        if trainer.global_rank == trainer.world_size - 1:
            stall(r"in wait_until.*\n.* for it in: .*in on_train_start")
        trainer.strategy.barrier()


def assert_last_rank_was_reported(output, ranks):
    report = reports(r"in wait_until.*\n.* for it in: .*in on_train_start", output)[0]
    assert re.search(rf"Rank {ranks - 1} is in: +stalling.py:\d+ in wait_until, from .* in on_train_start", report)
    assert re.search(rf"{name_ranks(range(ranks - 1)).capitalize()} waits? for it in: +strategy.barrier, ", report)
    assert "The job is moving again" in output
    assert "TCPStore" not in output  # torch's warning about a lost connection
