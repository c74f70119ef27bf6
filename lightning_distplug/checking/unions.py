"""Training data that cannot be cut by its indices: the ranks note their batches, and one device gets their union."""

import contextlib
import functools
import os
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_distplug.checking.job import Run
from lightning_distplug.compat.checking import changed
from lightning_distplug.data.fingerprint import fingerprint_of


class Unions:
    """
    Attributes:
        failure: Why one device has had to train on batches of its own.
    """

    def __init__(self, run: Run, rank: int) -> None:
        self._run, self._rank = run, rank
        self.is_needed = True  # not with micro-batches, where the strategy cuts the same batches or raises
        self.failure = ""
        self._is_on, self._step, self._batch = False, 0, b""
        self._collate: Callable[[list[Any]], Any] | None = None

    def watch(self, loader: Any) -> Any:
        self._is_on = self.is_needed and not self._run.is_stock
        if self._is_on and isinstance(loader, DataLoader) and loader.batch_sampler is not None:
            self._collate = loader.collate_fn
            if self._run.leads:
                return changed(loader, collate_fn=functools.partial(_note_samples, self._collate, self._run.lead))
        return loader

    def before_transfer(self, batch: Any) -> Any:
        """Return the batch to train on."""
        if self._is_on and self._run.leads:
            with contextlib.suppress(Exception):  # one device then says that it has none
                self._batch = pickle.dumps(batch)
        elif self._is_on and not self.failure:
            files = sorted(self._run.lead.glob(f"batch-{self._step}-*"))
            try:
                return self._union([pickle.loads(each.read_bytes()) for each in files])
            except Exception as error:
                self.failure = f"the ranks' batches cannot be joined into one ({error})"
        return batch

    def after_step(self, is_stand_in: bool) -> None:
        if self._is_on and self._run.leads and not is_stand_in:
            (self._run.lead / f"batch-{self._step}-{self._rank:05}").write_bytes(self._batch)
        self._step, self._batch = self._step + 1, b""

    def _union(self, batches: list[Any]) -> Any:
        if not batches:
            raise ValueError("they had fewer steps")
        files = [_file_of(each, self._run.lead) for each in batches]
        if self._collate is not None and all(each.exists() for each in files):
            return self._collate([sample for each in files for sample in pickle.loads(each.read_bytes())])
        return _joined(batches)


def _note_samples(collate: Callable[[list[Any]], Any], folder: Path, samples: list[Any]) -> Any:
    """It may run in a worker, which reads ahead, so the samples are filed by the batch that they make."""
    content = b""
    with contextlib.suppress(Exception):  # a sample may be any object
        content = pickle.dumps(samples)
    batch = collate(samples)
    if content and fingerprint_of([batch]) is not None:
        (draft := folder / f"draft-{os.getpid()}").write_bytes(content)
        draft.replace(_file_of(batch, folder))
    return batch


def _file_of(batch: Any, folder: Path) -> Path:
    return folder / f"samples-{fingerprint_of([batch])}"


def _joined(parts: list[Any], is_root: bool = True) -> Any:
    first = parts[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(parts)
    if isinstance(first, Mapping):
        return type(first)({key: _joined([each[key] for each in parts], False) for key in first})  # type: ignore[call-arg]
    if type(first) in (list, tuple) and all(isinstance(each, str | int | float) for each in first):
        return type(first)(each for part in parts for each in part)
    if type(first) in (list, tuple) and is_root:  # further in, the entries may be fields or samples
        return type(first)(_joined(list(field), False) for field in zip(*parts, strict=True))
    raise TypeError(f"they hold a {type(first).__name__}")
