"""`check`, and the fresh process that makes its runs."""

import contextlib
import functools
import importlib
import inspect
import io
import marshal
import multiprocessing
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from lightning.pytorch import Trainer

from lightning_distplug.checking.examination import examine
from lightning_distplug.checking.job import Build, Settings, Subject
from lightning_distplug.checking.processes import IS_RANK, Say, prepare_to_fork
from lightning_distplug.checking.report import Report
from lightning_distplug.compat.namespaces import is_lightning
from lightning_distplug.devices.grammar import DevicesInput

_SERVE = "import sys; from lightning_distplug.checking.api import serve; serve(int(sys.argv.pop()))"


def check(
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    *,
    devices: DevicesInput = "3xcpu",
    steps: int = 3,
    samples: int | None = 100,
    stages: Sequence[str] | str = (),
    stock: bool = False,
    ignore: Sequence[str] | str = (),
    tolerance: float = 1e-4,
    stall_after: float = 60,
    deadline: float = 600,
    progress: bool = True,
    **trainer_options: Any,
) -> Report:
    """Run a module on one device and on many, in fresh processes, and report whether the numbers are the same.

    Args:
        model: The LightningModule, which stays as it is. This and the next three may each be a function that makes it.
        train_dataloaders: As `Trainer.fit` takes them.
        val_dataloaders: As `Trainer.fit` takes them.
        datamodule: As `Trainer.fit` takes it.
        devices: Two or more devices of this machine, such as `3xcpu` or `cuda:0-2`.
        steps: The optimizer steps to take.
        samples: The most samples to evaluate from each loader. With None, no dataset is cut.
        stages: Any of fit (which also validates), validate, test and predict. By default, the first that it has.
        stock: Whether to add a column for stock DDP.
        ignore: Logged keys that may differ, with `*` as a wildcard.
        tolerance: The relative difference that counts as rounding in a value. Gradients get 10 times as much, and
            the weights' changes 100 times.
        stall_after: The seconds without progress that count as a hang.
        deadline: The most seconds that one run may take.
        progress: Whether to tell on stderr what is running.
        **trainer_options: What your Trainer gets, such as `strategy`, `callbacks` and `accumulate_grad_batches`.

    Returns:
        A report with `.passed`, which prints as a table.
    """
    if IS_RANK in os.environ:
        raise RuntimeError('A module calls `check` when it is imported. Put that under `if __name__ == "__main__":`.')
    settings = Settings(devices, steps, samples, stages, stock, ignore, tolerance, stall_after, deadline, progress)
    if unknown := trainer_options.keys() - inspect.signature(Trainer).parameters.keys():
        raise TypeError(f"Neither `check` nor the Trainer has an option {min(unknown)!r}.")
    if datamodule is not None and not (train_dataloaders is None and val_dataloaders is None):
        raise ValueError("`check` got both loaders and a `datamodule`. Pass one or the other.")
    if not (is_lightning(model, "LightningModule") or _is_maker(model)):
        raise TypeError(f"`check` needs a LightningModule, or a function that makes one, not a {type(model).__name__}.")
    pickler = _Pickler(content := io.BytesIO())
    try:
        pickler.dump(
            functools.partial(subject_of, model, train_dataloaders, val_dataloaders, datamodule, trainer_options)
        )
    except Exception as error:
        raise TypeError(
            f"`check` sends copies to fresh processes, but one cannot be made: {error}. Pass a function that makes the "
            "module or the data in its place."
        ) from error

    def say(line: str) -> None:
        if line and progress:
            print(line, file=sys.stderr)

    return _in_fresh_process(sorted(pickler.modules), content.getvalue(), settings, say)


def examine_after_imports(build: Build, settings: Settings, say: Say) -> Report:
    """Make a check's runs, from a process that has called `prepare_to_fork` and then imported the user's modules.

    If one of those has started CUDA, a rank forked from here could not use it. The ranks are then forked from a
    fresh process, and each imports the modules for itself. For that, `build` must be picklable.
    """
    if torch.cuda.is_initialized():
        return _in_fresh_process([], pickle.dumps(build), settings, say)
    return examine(build, settings, say)


def subject_of(model: Any, train: Any, validation: Any, datamodule: Any, trainer_options: dict[str, Any]) -> Subject:
    if is_lightning(train, "LightningDataModule"):  # as `fit` takes it
        train, datamodule = None, train
    model, train, validation, datamodule = (
        each() if _is_maker(each) else each for each in (model, train, validation, datamodule)
    )
    if train is not None:
        model.train_dataloader = lambda: train
    if validation is not None:
        model.val_dataloader = lambda: validation
    return Subject(model, datamodule, trainer_options)


def _is_maker(value: Any) -> bool:
    return isinstance(value, FunctionType | functools.partial | type) or inspect.ismethod(value)


class _Pickler(cloudpickle.Pickler):
    """It takes classes from a script or a notebook along, and notes the modules of the others."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            self.modules.add(str(value.__module__))
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, which a finding shows
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, ModuleType) and type(value) is not ModuleType:  # such as `torch.backends.cudnn`
            return importlib.import_module, (value.__name__,)
        # A datamodule or a strategy keeps the Trainer that it has last run with.
        return (type(None), ()) if is_lightning(value, "Trainer") else super().reducer_override(value)


def _in_fresh_process(modules: list[str], pickled_build: bytes, settings: Settings, say: Say) -> Report:
    """The process imports `modules` once, so that its ranks need not. Only they unpickle the user's objects."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        host = subprocess.Popen(
            [sys.executable, "-c", _SERVE, str(theirs.fileno())],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(each or os.getcwd() for each in map(str, sys.path))},
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    try:
        say("Starting a fresh process")
        ours.send((modules, pickled_build, settings))
        while ours.poll(settings.deadline + 60):
            if isinstance(message := ours.recv(), Report):
                return message
            say(message)
        return Report(findings=["It hangs while its modules are imported."])
    except (EOFError, ConnectionError):
        return Report(findings=[f"The process that imports its modules has ended with code {host.wait()}."])
    finally:
        host.terminate()  # it ends its ranks, and removes its folder
        with contextlib.suppress(subprocess.TimeoutExpired):
            host.wait(10)
        host.kill()
        host.wait()
        ours.close()


def _built(pickled_build: bytes) -> Subject:
    return pickle.loads(pickled_build)()


def serve(descriptor: int) -> None:
    """If the caller is gone, the next line of progress fails, and that ends the run."""
    prepare_to_fork()
    with Connection(descriptor) as caller, contextlib.suppress(ConnectionError, EOFError):
        modules, pickled_build, settings = caller.recv()
        os.environ[IS_RANK] = ""
        for name in modules:
            with contextlib.suppress(Exception):  # a rank reports it, if it needs the module
                importlib.import_module(name)
        caller.send(examine_after_imports(functools.partial(_built, pickled_build), settings, caller.send))
        os._exit(0)  # the caller does not wait for exit handlers
