"""What restarts need of Lightning and torch: a way into each run, its checkpoint, and the facts of a failure."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distplug.compat.patches import Patch

_CHOICE = Patch(
    "the Trainer's choice of a checkpoint",
    "a run that loads one starts",
    "Lightning looks for the last or best one on each rank's own disk, before the ranks can talk.",
)

_DEVICE_PATIENCE = 5.0  # seconds for a device to finish the work that the host has queued


class _AlreadyLaunched:
    """The launcher of a strategy to which Lightning gives none, because something else has started the ranks."""

    is_interactive_compatible = True

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def kill(self, signum: int) -> None:
        """This process has started no other."""


def launch_through(strategy: Any, run: Callable[..., Any]) -> None:
    """Have each rank call `run(trainer, function, *args)` where it would call the Trainer's `function(*args)`.

    The launcher is the only part of a strategy that acts before Lightning reads `ckpt_path`. Call this after the
    strategy has made its launcher.
    """
    strategy._launcher = strategy._launcher or _AlreadyLaunched()
    vars(strategy._launcher)["launch"] = partial(_launch, strategy._launcher, run)


def _launch(
    launcher: Any, run: Callable[..., Any], function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any
) -> Any:
    on_rank = function if trainer is None else partial(run, trainer, function)
    return type(launcher).launch(launcher, on_rank, *args, trainer=trainer, **kwargs)


Chooser = Callable[[Any, Callable[[], Any] | None], Any]


@contextmanager
def choosing_checkpoint_late(trainer: pl.Trainer, choose: Chooser) -> Iterator[None]:
    """Put off the choice of a checkpoint until it is loaded, by when the ranks are connected.

    `choose(ckpt_path, look)` is a context manager that gives the checkpoint's name and the path to read it from.
    `look()` returns Lightning's own choice on this rank. `look` is `None` if the user has named a file.
    """
    connector, look = trainer._checkpoint_connector, None

    def parse(stock: Callable[..., Any], stage: Any, ckpt_path: Any, **kwargs: Any) -> Any:
        nonlocal look
        if ckpt_path not in (None, "last", "best", "hpc"):
            return stock(stage, ckpt_path, **kwargs)
        look = partial(stock, stage, ckpt_path, **kwargs)
        return ckpt_path

    def load(stock: Callable[..., None], ckpt_path: Any = None, *args: Any, **kwargs: Any) -> None:
        patches.close()
        with choose(ckpt_path, look) as (name, readable):
            stock(readable, *args, **kwargs)
        connector._ckpt_path = name

    with ExitStack() as patches:
        patches.enter_context(_CHOICE.wrap(connector, "_parse_ckpt_path", lambda stock: partial(parse, stock)))
        patches.enter_context(_CHOICE.wrap(connector, "resume_start", lambda stock: partial(load, stock)))
        yield


def save_without_barrier(trainer: pl.Trainer, path: str) -> None:
    """`Trainer.save_checkpoint`, without the wait for the other ranks at its end."""
    trainer.strategy.save_checkpoint(trainer._checkpoint_connector.dump_checkpoint(False), path)


def running_hook(trainer: pl.Trainer) -> str | None:
    """Return the name of the hook that is running, or that an exception has just left."""
    return trainer.lightning_module._current_fx_name


def change_mark(tensor: Tensor) -> tuple[int, int]:
    """Return numbers that change when the tensor is written in place, or gets new `data`."""
    has_address = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return 0 if tensor.is_inference() else tensor._version, tensor.data_ptr() if has_address else 0


def collectives_have_succeeded(device: torch.device) -> bool:
    """Return whether the device has finished its queued work, with no collective aborted on the way.

    The order matters. An abort releases the stream too, but NCCL's watchdog records the error before it aborts.
    """
    stream, end = torch.accelerator.current_stream(device), time.monotonic() + _DEVICE_PATIENCE
    try:
        while not stream.query():
            if time.monotonic() > end:
                return False
            time.sleep(0.01)
        groups = [
            group for group in dist.distributed_c10d._world.pg_map if torch.device(device.type) in group._device_types
        ]
        return bool(groups) and all(_error_of(group, device) == "SUCCESS" for group in groups)
    except (AttributeError, RuntimeError):  # the device has failed, or its backend keeps no record of errors
        return False


def _error_of(group: dist.ProcessGroup, device: torch.device) -> str:
    backend = group._get_backend(device)
    # In torch 2.16 a backend that keeps no record of errors says that it has had none.
    return backend.get_error().name if backend.name() == "nccl" else "UNKNOWN"
