"""Fork a run's ranks from this process, which has only imported, and see that they end."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lightning_distplug.checking.job import Build, Run, Settings
from lightning_distplug.checking.probe import Record
from lightning_distplug.checking.rank import run_rank

IS_RANK = "DISTPLUG_CHECK_RANK"
Say = Callable[[str], None]  # it gets a line of progress, or an empty one many times a second

_TICK, _BETWEEN_LINES = 0.02, 10.0
_STALL = re.compile(r"^No progress (on rank \d+ )?for \d+ s.*(\n.+)*", re.MULTILINE)
_LIBRARIES = re.compile(r"[/\\](torch|lightning|pytorch_lightning|lightning_\w+)[/\\](?!demos)|contextlib\.py")


class Outcome(NamedTuple):
    records: list[Record]  # by rank; none if the run failed
    failure: str = ""  # "crashes" or "hangs"
    detail: str = ""


def prepare_to_fork() -> None:
    """Threads of OpenMP and a started CUDA do not survive a fork. Call this before the user's code is imported."""
    if not hasattr(os, "fork"):
        raise OSError("A check forks its ranks, which Windows cannot do. Run it in WSL.")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    torch.set_num_threads(1)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    from torch import _dynamo  # noqa: F401  # each rank would take seconds to import it


def launch(build: Build, settings: Settings, run: Run, folder: Path, say: Say) -> Outcome:
    folder.mkdir(exist_ok=True)
    context, lifeline = multiprocessing.get_context("fork"), os.pipe()
    ranks = [
        context.Process(target=_rank_main, args=(build, settings, run, rank, folder, lifeline))
        for rank in range(run.ranks)
    ]
    try:
        for each in ranks:
            each.start()
        return _watch(ranks, folder, settings, say)
    finally:
        for each in (each for each in ranks if each.pid is not None):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(each.pid, signal.SIGKILL)  # type: ignore[arg-type]  # the rank and its loaders' workers
            each.kill()
            each.join()
        for end in lifeline:
            os.close(end)


def _watch(ranks: list[Any], folder: Path, settings: Settings, say: Say) -> Outcome:
    start = said = time.monotonic()
    while True:
        time.sleep(_TICK)
        if len(records := sorted(folder.glob("record-*"))) == len(ranks):
            return Outcome([pickle.loads(each.read_bytes()) for each in records])
        # The others then fail too, with a closed connection.
        if ended := [(rank, code) for rank, each in enumerate(ranks) if (code := each.exitcode) is not None]:
            rank, code = ended[0]
            how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            hint = " The system does that when it runs out of memory." * (code == -signal.SIGKILL)
            return Outcome([], "crashes", f"Rank {rank} {how}.{hint}\n{_tail(folder / f'output-{rank}', 1000)}".strip())
        if errors := sorted(folder.glob("error-*")):
            error = pickle.loads(errors[0].read_bytes())
            return Outcome([], "hangs" if "Timed out waiting" in error else "crashes", error)
        for output in folder.glob("output-*"):
            if stall := _STALL.search(_tail(output, 8000)):
                return Outcome([], "hangs", f"{stall[0]}\nIf it is only slow, raise `stall_after`.")
        now, place = time.monotonic(), _tail(folder / "status", 100) or "its setup"
        if now - start > settings.deadline:
            advice = "If it is only slow, raise `deadline`, or give it less data."
            return Outcome([], "hangs", f"It has not ended after {settings.deadline:g} s, and is in {place}. {advice}")
        is_due = now - said > _BETWEEN_LINES
        said = now if is_due else said
        say(f"  {now - start:.0f} s: {place}" if is_due else "")


def _tail(file: Path, size: int) -> str:
    with contextlib.suppress(FileNotFoundError), file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - size))
        return stream.read().decode(errors="replace")
    return ""


def _rank_main(build: Build, settings: Settings, run: Run, rank: int, folder: Path, lifeline: tuple[int, int]) -> None:
    os.setsid()
    os.close(lifeline[1])
    watcher = threading.Thread(target=_end_with_parent, args=(lifeline[0],), daemon=True)
    watcher.start()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.stdout = sys.stderr = (folder / f"output-{rank}").open("a", 1, "utf-8", "backslashreplace")
    for descriptor in (1, 2):
        os.dup2(sys.stderr.fileno(), descriptor)
    faulthandler.enable(sys.stderr)
    multiprocessing.set_start_method("fork", force=True)  # for the loaders' workers
    torch.set_num_threads(int(os.getenv("OMP_NUM_THREADS") or max(1, (os.cpu_count() or 1) // len(settings.indices))))
    place = {IS_RANK: rank, "RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": run.ranks, "NODE_RANK": 0, "GROUP_RANK": 0}
    os.environ.update({name: str(value) for name, value in place.items()})
    try:
        name, content = f"record-{rank:05}", pickle.dumps(run_rank(build, settings, run, rank, folder))
    except BaseException as error:
        name, content = f"error-{time.time_ns()}", pickle.dumps(_described(error, rank, run.ranks))
    (draft := folder / f"draft-{rank}").write_bytes(content)
    draft.replace(folder / name)
    watcher.join()  # to leave now would close connections that the others still read from


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _described(error: BaseException, rank: int, ranks: int) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not _LIBRARIES.search(frame.filename)]
    lines = [*traceback.format_list(own[-6:] or frames[-1:]), *traceback.format_exception_only(error)]
    return "".join([f"On rank {rank}:\n" * (ranks > 1), *lines]).rstrip()
