"""Ranks on hosts that share a network and no temporary folder."""

import os
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lightning_distplug as dp
from tests.cluster.hosts import INTERFACE, address_of, hosts, ip, move_to
from tests.collectives.test_planes import move_host_data
from tests.collectives.test_socket_mesh import own_addresses, plane_name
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
def test_sockets_take_the_network_that_gloo_takes(found_by, version):
    def check():
        move_host_data()
        return plane_name(), own_addresses()

    found = run_on_hosts(2, 2, check, found_by, version)
    assert found == [("SocketPlane", [address_of(rank // 2, version)] * 3) for rank in range(4)]


@pytest.mark.parametrize("host_name", ["unknown", "no..domain"])
def test_containers_whose_host_name_does_not_resolve_stay_on_gloo(host_name):
    def check():
        move_host_data()
        return plane_name()

    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    with hosts(1) as (name,):
        assert run_ranks(2, check, prepare=lambda *_: move_to(name, host_name)) == ["HostPlane"] * 2


def test_uneven_and_exact_training():
    sizes, bad = [8, 0, 21], [9]

    def train():
        uneven, exact = Model(bad=bad), Model()
        make_trainer(**OWN_DATA).fit(uneven, own_loader(sizes), DataLoader(ROWS[:5]))
        make_trainer(dp.DistPlugStrategy(exact_train=True)).fit(exact, DataLoader(ROWS[:23], 7), DataLoader(ROWS[:5]))
        return plane_name(), weights(uneven), weights(exact)

    results, alone = run_on_hosts(3, 1, train), Model()
    trainer = pl.Trainer(accelerator="cpu", max_epochs=2, **QUIET)
    trainer.fit(alone, DataLoader(ROWS[:23], 7), DataLoader(ROWS[:5]))
    for plane, uneven, exact in results:
        assert plane == "SocketPlane"
        assert_close(uneven, by_hand(sizes, bad=bad))
        assert_close(exact, weights(alone))


@pytest.mark.parametrize(
    ("seconds", "message"), [(2, "Timed out waiting 2000ms for rank {}"), (60, "Rank {} cannot be reached")]
)
def test_a_cut_wire_ends_the_call_on_both_sides(seconds, message):
    """Whichever gives up first, the group or TCP, the other rank is named."""

    def check():
        rank, group = dist.get_rank(), dist.new_group(timeout=timedelta(seconds=seconds))
        dp.gather(None, group=group)
        dist.barrier()
        if seconds > 2:
            Path("/proc/sys/net/ipv4/tcp_retries2").write_text("2")  # this host's; by default it takes 15 minutes
        ip(f"link set {INTERFACE} down")
        with pytest.raises(dist.DistNetworkError, match=message.format(1 - rank)):
            dp.gather([rank], group=group)

    run_on_hosts(2, 1, check)
