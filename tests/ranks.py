"""Run a function on real gloo ranks, in a fraction of a second, with a deadline."""

import contextlib
import faulthandler
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import cloudpickle
import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class RankFailure(AssertionError):
    """A rank raised, died or missed the deadline."""


class _ToCpuPickler(cloudpickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, torch.Tensor) and value.device.type not in ("cpu", "meta"):
            return value.detach().cpu().__reduce_ex__(self.proto)
        return super().reducer_override(value)


def run_ranks(world_size, function, *args, deadline=90, backend="gloo", prepare=None, **kwargs):
    """Return each rank's `function(*args, **kwargs)`, which may be a closure.

    The process group is already started, and a `Trainer(devices=world_size)` adopts it. `backend=None` starts none.
    `prepare(rank, world_size)` runs before that. The ranks share a temporary working directory. Tensors in a result
    come back on the CPU.
    """
    # Python's fork server ignores our `sys.path`, and would preload an installed copy in place of this checkout.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        multiprocessing.forkserver.ensure_running()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "work").mkdir()
        (folder / "job").write_bytes(cloudpickle.dumps((prepare, function, args, kwargs)))
        processes = [
            _CONTEXT.Process(target=_rank_main, args=(rank, world_size, backend, folder, dict(os.environ)))
            for rank in range(world_size)
        ]
        try:
            for process in processes:
                process.start()
            _watch(processes, folder, deadline)
        finally:
            for process in processes:
                _end(process)
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(world_size)]


def _watch(processes, folder, deadline):
    end = time.monotonic() + deadline
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    while running:
        finished = multiprocessing.connection.wait(list(running), timeout=max(0, end - time.monotonic()))
        if not finished:
            for rank in running.values():
                os.kill(processes[rank].pid, signal.SIGUSR1)
            time.sleep(0.5)  # lets the stuck ranks write their stacks
            raise RankFailure(_report(f"ranks {list(running.values())} missed the {deadline} s deadline", folder))
        for sentinel in finished:
            rank = running.pop(sentinel)
            processes[rank].join()
            if processes[rank].exitcode != 0:
                raise RankFailure(_report(f"rank {rank} ended with code {processes[rank].exitcode}", folder))


def _report(headline, folder):
    outputs = sorted(folder.glob("output*"))
    return "\n".join([headline, *(f"--- {path.name}\n{path.read_text(errors='replace')[-6000:]}" for path in outputs)])


def _end(process):
    if process.pid is not None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the rank and its loader workers
        process.kill()
        process.join()


def _rank_main(rank, world_size, backend, folder, environment):
    os.setsid()
    output = os.open(folder / f"output{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(output)
    faulthandler.register(signal.SIGUSR1, output)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers
    torch.set_num_threads(1)
    code = 0
    try:
        prepare, function, args, kwargs = pickle.loads((folder / "job").read_bytes())
        os.chdir(folder / "work")
        if prepare is not None:
            prepare(rank, world_size)
        if backend is not None:
            os.environ["LOCAL_RANK"] = str(rank)
            store = dist.FileStore(str(folder / "store"), world_size)
            dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
        result = function(*args, **kwargs)
        with open(folder / f"result{rank}", "wb") as file:
            _ToCpuPickler(file).dump(result)
        if backend is not None:
            # Leaving early would close connections that a slower rank still reads from.
            store.set(f"done{rank}", "")
            store.wait([f"done{peer}" for peer in range(world_size)])
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
