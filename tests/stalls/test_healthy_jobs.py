"""A job that moves gets no report, sends nothing, and keeps nothing."""

import contextlib
import gc
import io
import os
import pdb
import socket
import threading
import time
from unittest import mock

import lightning.pytorch as pl
import psutil
import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_distplug.compat.patches import patched
from lightning_distplug.stalls.inquiry import StoreClient
from tests.stalls.stalling import STDERR, Model, make_trainer, reports, run_on_tcp, wait_until


def our_threads():
    return sorted(thread.name for thread in threading.enumerate() if thread.name.startswith("distplug-stalls"))


@pytest.mark.slow
def test_a_rank_that_moves_while_the_other_waits():
    """Each of the four phases outlasts `stall_after`."""

    def slowly(trainer):
        time.sleep(0.3 * (trainer.global_rank == 1))

    class SameHook(pl.Callback):
        def on_test_start(self, trainer, module):
            slowly(trainer)

    class Slow(Model):
        def on_test_epoch_start(self):
            for _ in DataLoader(range(7)):
                slowly(self.trainer)
            slowly(self.trainer)
            slowly(self.trainer)
            slowly(self.trainer)
            slowly(self.trainer)
            slowly(self.trainer)
            slowly(self.trainer)
            slowly(self.trainer)

        def test_step(self, batch):
            slowly(self.trainer)

    def test():
        trainer = make_trainer(*(SameHook() for _ in range(7)), stall_after=1.5)
        with mock.patch.object(StoreClient, "ask", autospec=True, side_effect=StoreClient.ask) as ask:
            trainer.test(Slow(), DataLoader(range(14)), verbose=False)
        return ask.call_count, reports("slowly")

    (asked, found), _ = run_on_tcp(2, test)
    assert asked >= 4
    assert found == []


def test_a_debuggers_prompt_is_no_stall():
    class Slowly(io.StringIO):
        def readline(self):
            time.sleep(1.2)
            return "continue\n"

    class Debugs(Model):
        def on_train_start(self):
            pdb.Pdb(stdin=Slowly(), stdout=io.StringIO(), nosigint=True).set_trace()
            self.was_debugged = True

    def fit():
        make_trainer(stall_after=0.4).fit(Debugs())
        return reports("readline")

    assert run_on_tcp(1, fit) == [[]]


def counting_proxy(port, sent):
    """Return a port that leads to the store, and add the length of whatever is sent there to `sent`."""
    server = socket.create_server(("127.0.0.1", 0))

    def copy(source, target, lengths):
        while data := source.recv(1 << 16):
            lengths.append(len(data))
            target.sendall(data)

    def accept():
        wait_until(lambda: any(each.laddr.port == port for each in psutil.net_connections() if each.status == "LISTEN"))
        while True:
            client, store = server.accept()[0], socket.create_connection(("127.0.0.1", port))
            for ends in (client, store, sent), (store, client, []):
                threading.Thread(target=copy, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return server.getsockname()[1]


@pytest.mark.slow
def test_steps_send_nothing_to_the_store():
    sent, totals = [], []

    def fit():
        class Counts(Model):
            def on_train_epoch_end(self):
                time.sleep(0.1)
                totals.append(sum(sent))

        make_trainer(stall_after=4, max_epochs=50, limit_train_batches=2).fit(Counts())
        return totals

    totals = run_on_tcp(2, fit, via=lambda port: counting_proxy(port, sent))[1]
    # The one request comes after a quarter of `stall_after`, and is then left open.
    assert totals[0] < totals[-1]
    assert len(set(totals[-25:])) == 1


def test_nothing_outlives_a_run_however_it_ends():
    class Ends(Model):
        def __init__(self, how):
            super().__init__()
            self.how = how

        def on_train_start(self):
            wait_until(lambda: "distplug-stalls-listener" in our_threads())
            self.trainer.strategy.barrier()
            if self.how == "new profiler":
                self.trainer.profiler = pl.profilers.PassThroughProfiler()
            if self.how in ("error", "error in on_exception"):
                raise KeyError(self.how)

        def on_fit_end(self):
            if self.how == "late error":
                raise KeyError(self.how)

    class Raises(pl.Callback):
        def on_exception(self, trainer, module, exception):
            if module.how == "error in on_exception":
                raise KeyError("again")

    def fit():
        open_files = []
        for how in ("well", "well", "new profiler", "error", "late error", "error in on_exception"):
            with pytest.raises(KeyError) if "error" in how else contextlib.nullcontext():
                make_trainer(Raises()).fit(Ends(how))
            assert (our_threads(), patched()) == ([], []), how
            gc.collect()
            dist.barrier()
            open_files.append(psutil.Process().num_fds())
        return open_files

    open_files = run_on_tcp(2, fit)[1]  # rank 0 also has the server's ends, which close a moment later
    assert len(set(open_files)) == 1


@pytest.mark.parametrize("stall_after", [120, None])
def test_a_short_run_opens_no_connection(stall_after):
    class Looks(Model):
        def on_train_end(self):
            self.threads = our_threads()

    def fit():
        with mock.patch.object(StoreClient, "_connect") as connect:
            make_trainer(stall_after=stall_after).fit(model := Looks())
        return model.threads, connect.call_count

    assert run_on_tcp(2, fit) == [(["distplug-stalls-watch"] if stall_after else [], 0)] * 2


@pytest.mark.parametrize("listening", [False, True])
def test_a_rank_that_outlasts_the_store_prints_nothing(listening):
    class Outlasts(Model):
        def on_train_end(self):
            if listening:
                wait_until(lambda: "distplug-stalls-listener" in our_threads())
            self.trainer.strategy.barrier()

        def teardown(self, stage):
            if self.global_rank == 1:
                wait_until(lambda: not psutil.pid_exists(self.first))
                for _ in DataLoader(range(15)):
                    time.sleep(0.1)

    def fit():
        os.dup2(os.open(STDERR, os.O_WRONLY | os.O_APPEND), 2)  # torch's warnings come from C++
        processes = [None, None]
        dist.all_gather_object(processes, os.getpid())
        model = Outlasts()
        model.first = processes[0]
        make_trainer(stall_after=4).fit(model)
        return our_threads(), STDERR.read_text()

    threads, stderr = run_on_tcp(2, fit, wait_for_all=False)[1]
    assert threads == []
    assert "TCPStore" not in stderr and "Utils.hpp" not in stderr and "Traceback" not in stderr
