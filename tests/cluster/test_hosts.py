"""Ranks on hosts that share only a network."""

import os
import time
import warnings
from datetime import timedelta

import lightning.pytorch as pl
import pytest
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.cluster.hosts import INTERFACE, address_of, hosts, ip, move_to
from tests.collectives.host_data import move_host_data
from tests.ranks import QUIET, run_ranks
from tests.training.support import OWN_DATA, ROWS, Model, by_hand, make_trainer, own_loader, weights


def run_on_hosts(count, ranks_on_each, function, found_by="interface", version=4):
    def prepare(rank, _):
        host = rank // ranks_on_each
        move_to(names[host], "localhost" if found_by == "interface" else address_of(host, version))
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        if found_by == "interface":
            os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE

    with hosts(count, version) as names:
        return run_ranks(count * ranks_on_each, function, prepare=prepare)


@pytest.mark.parametrize(("found_by", "version"), [("interface", 4), ("host name", 4), ("host name", 6)])
def test_host_data_takes_the_network_that_the_job_takes(found_by, version):
    def check():
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # the fallback would warn
            move_host_data()

    run_on_hosts(2, 2, check, found_by, version)


def test_uneven_and_exact_training():
    sizes, bad = [8, 0, 21], [9]

    def train():
        uneven, exact = Model(bad=bad), Model()
        make_trainer(**OWN_DATA).fit(uneven, own_loader(sizes), DataLoader(ROWS[:5]))
        make_trainer(dp.DistPlugStrategy(exact_train=True)).fit(exact, DataLoader(ROWS[:23], 7), DataLoader(ROWS[:5]))
        return weights(uneven), weights(exact)

    results, alone = run_on_hosts(3, 1, train), Model()
    trainer = pl.Trainer(accelerator="cpu", max_epochs=2, **QUIET)
    trainer.fit(alone, DataLoader(ROWS[:23], 7), DataLoader(ROWS[:5]))
    for uneven, exact in results:
        assert_close(uneven, by_hand(sizes, bad=bad))
        assert_close(exact, weights(alone))


def test_a_cut_wire_ends_the_call_on_both_sides():
    def check():
        group = dist.new_group(timeout=timedelta(seconds=2))
        dp.gather(None, group=group)
        dist.barrier()
        time.sleep(0.2)  # the barrier's last message is on its way
        ip(f"link set {INTERFACE} down")
        with pytest.raises(RuntimeError, match="2000ms"):
            dp.gather([dist.get_rank()], group=group)

    run_on_hosts(2, 1, check)
