"""Turn one loader's steps on this rank into rows: each sample once, under its number."""

import functools
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from lightning_distplug.outputs.parquet.forms import UNKNOWN, Form, merged
from lightning_distplug.outputs.parquet.part_writer import PartWriter
from lightning_distplug.outputs.parquet.survey import Written
from lightning_distplug.outputs.parquet.tables import ROOT, Layout, Step
from lightning_distplug.outputs.sample_order import Origin
from lightning_distplug.outputs.sources import Source


class LoaderRows:
    """
    Attributes:
        steps: How many this rank has ended.
        met: How many of their samples were on disk already.
        new: How many were not.
    """

    def __init__(self, source: Source, written: Written, writer: PartWriter) -> None:
        self.source, self.written, self.writer = source, written, writer
        self.form = functools.reduce(lambda a, b: merged(a, b, ROOT), dict.fromkeys(written.files.values()), UNKNOWN)
        self.steps = self.met = self.new = 0
        self._layout = Layout(self.form)
        self._unnumbered = 0

    def add(self, output: Any, batch: Any) -> None:
        output, found, samples = self.source.reader.read(output, batch)
        origin = found or Origin(None, None)
        if origin.indices is None and self.written.files:
            raise ValueError("this loader's samples have no numbers, so it cannot be resumed. Name another folder.")
        indices = None if origin.indices is None else self.source.offset + np.asarray(origin.indices, np.int64)
        real = 0 if indices is None else len(indices) - origin.padding
        is_new = np.ones(0, bool) if indices is None else ~self.written.samples.has(indices[:real])
        self.met += real - int(is_new.sum())
        self.new += int(is_new.sum())
        if output is not None:
            is_short = samples is not None and samples < (self.source.batch_size or 0)
            self._write(Step(output, samples, is_short, self.form), origin, indices, is_new)
        self.steps += 1

    def _write(self, step: Step, origin: Origin, indices: np.ndarray | None, is_new: np.ndarray) -> None:
        size = origin.size
        count = max(step.row_counts.values(), default=size or 1)
        if not count:
            return
        is_divisible = count == size and len(step.row_counts) == len(step.leaves)
        self._check_rows(step, count if size is None or origin.streamed else size)
        if indices is None:
            rows = np.arange(count - origin.padding if size else count * (1 - origin.padding))
            indices = self.source.first + self._unnumbered + np.arange(count)
            self._unnumbered, self.new = self._unnumbered + len(rows), self.new + len(rows)
        elif count == size:
            rows = np.flatnonzero(is_new)
        else:  # the dataset made the batch, and its rows share one number
            rows, indices = np.arange(count * is_new[:1].sum()), np.full(count, indices[0])
        if origin.padding and len(rows) and len(step.row_counts) < len(step.leaves):
            rank_zero_warn(
                f"WriteOutputs: {min(step.leaves.keys() - step.row_counts.keys())} is one value for each batch, and "
                "some batches held samples that the DistributedSampler repeated. Return a value for each sample, or "
                'use strategy="distplug".'
            )
        if (form := self._merged_with(step)) != self.form:
            self.form, self._layout = form, Layout(form)
        while len(rows):
            room = self.writer.room if is_divisible else None
            taken, rows = (rows, rows[:0]) if room is None else (rows[:room], rows[room:])
            self.writer.add(*self._layout.encode(step, taken, indices[taken]), self._layout)

    def _merged_with(self, step: Step) -> Form:
        try:
            return merged(self.form, step.form, ROOT)
        except ValueError as error:
            if self.steps or not self.written.files:
                raise
            raise ValueError(f"the folder has other columns: {error} Name another folder.") from None

    @staticmethod
    def _check_rows(step: Step, samples: int) -> None:
        for path, count in step.row_counts.items():
            if count != samples:
                raise ValueError(
                    f"{path} has {count} rows for a batch of {samples} samples, and a table has a row for each "
                    "sample. Return a list with an entry for each sample."
                )
