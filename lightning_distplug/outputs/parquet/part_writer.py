"""Write one rank's rows of one loader into Parquet files, in the background."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from lightning_distplug.outputs.parquet.arrays import EmptyShapes
from lightning_distplug.outputs.parquet.folder import Claim, Folder, Footer
from lightning_distplug.outputs.parquet.forms import Form
from lightning_distplug.outputs.parquet.tables import INDEX, Layout

# A row group is collected while the last one is written, so memory holds two.
_GROUP_BYTES, _GROUP_STEPS = 8 << 20, 1024
# Without `rows_per_file`. A kill loses the open file.
_FILE_BYTES, _FILE_SECONDS = 256 << 20, 60


class _OpenFile:
    """A file that is being written."""

    def __init__(self, folder: Folder, layout: Layout) -> None:
        self._folder, self._draft = folder, folder.draft()
        self._writer: pq.ParquetWriter | None = None
        self._schema = layout.schema

    def write(self, table: pa.Table) -> None:
        if self._writer is None:
            # Model outputs seldom repeat, so dictionaries and their statistics would only cost time.
            options: dict[str, Any] = {"use_dictionary": False, "write_statistics": [INDEX]}
            self._writer = pq.ParquetWriter(self._draft.file, self._schema, **options)
        self._writer.write_table(table)

    def publish(self, name: str, footer: Footer, claim: Claim) -> None:
        assert self._writer is not None
        self._writer.add_key_value_metadata(footer.as_metadata())
        self._writer.close()
        self._draft.close()
        with self._folder.holding(claim):
            self._folder.publish(self._draft, name)

    def discard(self) -> None:
        if self._writer is not None:
            with contextlib.suppress(OSError, ValueError):
                self._writer.close()
            self._writer.is_open = False  # or it would try again when it is collected
        self._folder.discard(self._draft)


class PartWriter:
    """The calling thread collects row groups, and a thread of its own writes them.

    Attributes:
        files: The form of each file that is whole, by name.
    """

    # Of the open file.
    _layout: Layout
    _empty: EmptyShapes
    _first: int
    _opened: float

    def __init__(self, folder: Folder, prefix: str, claim: Claim, rank: int, rows_per_file: int | None) -> None:
        self.files: dict[str, Form] = {}
        self._folder, self._prefix, self._claim, self._rank = folder, prefix, claim, rank
        self._rows_per_file = rows_per_file
        self._thread = ThreadPoolExecutor(1, "distplug writer")
        self._writing: Future[None] | None = None
        self._part: _OpenFile | None = None  # the writing thread's
        self._group: list[pa.Table] = []
        self._group_bytes = self._rows = self._bytes = 0

    @property
    def room(self) -> int | None:
        """How many more rows the open file takes."""
        return None if self._rows_per_file is None else self._rows_per_file - self._rows

    def add(self, table: pa.Table, empty: EmptyShapes, layout: Layout) -> None:
        """Put all the rows into one file. It raises what went wrong with earlier ones."""
        if self._writing is not None and self._writing.done():
            self._writing.result()
        if self._rows and (layout is not self._layout or (self.room is not None and len(table) > self.room)):
            self.end_file()
        if not self._rows:
            self._layout, self._first, self._opened = layout, table[INDEX][0].as_py(), time.monotonic()
            self._empty = {}
        for path, shapes in empty.items():
            self._empty.setdefault(path, []).extend(shapes)
        self._group.append(table)
        size = table.get_total_buffer_size()
        self._rows += len(table)
        self._bytes += size
        self._group_bytes += size
        if self._is_full():
            self.end_file()
        elif self._group_bytes >= _GROUP_BYTES or len(self._group) >= _GROUP_STEPS:
            self._hand_over(None)

    def end_file(self) -> None:
        if self._rows:
            self._rows = self._bytes = 0
            self._hand_over(Footer(self._layout.form, self._empty, self._rank))

    def close(self) -> None:
        """Return once all rows are in whole files."""
        try:
            self.end_file()
            if self._writing is not None:
                self._writing.result()
        finally:
            self._thread.shutdown()

    def rewrite(self, name: str, layout: Layout) -> None:
        """Give a whole file the types that later rows have settled, such as that of a list that was always empty."""

        def copy() -> None:
            self._part = _OpenFile(self._folder, layout)
            with self._folder.reading(name) as (file, footer):
                for group in range(file.num_row_groups):
                    table = file.read_row_group(group, use_threads=False)
                    self._part.write(table.select(layout.schema.names).cast(layout.schema))
            self._publish(name, footer._replace(form=layout.form))

        self._whole_or_absent(copy)

    def _is_full(self) -> bool:
        if self.room is not None:
            return self.room <= 0
        return self._bytes >= _FILE_BYTES or time.monotonic() - self._opened >= _FILE_SECONDS

    def _hand_over(self, footer: Footer | None) -> None:
        if self._writing is not None:
            self._writing.result()  # a slow disk holds the steps up, so that rows do not pile up
        group, layout, first = self._group, self._layout, self._first
        self._group, self._group_bytes = [], 0

        def write() -> None:
            self._part = self._part or _OpenFile(self._folder, layout)
            if group:
                self._part.write(pa.concat_tables(group))
                group.clear()
            if footer is not None:
                # The first index leads, so that readers that go by name meet contiguous shards in order.
                name = f"part-{first:016}-{self._claim.attempt}-{self._rank}-{len(self.files)}.parquet"
                self._publish(self._prefix + name, footer)

        self._writing = self._thread.submit(self._whole_or_absent, write)

    def _publish(self, name: str, footer: Footer) -> None:
        assert self._part is not None
        self._part.publish(name, footer, self._claim)
        self._part, self.files[name] = None, footer.form

    def _whole_or_absent(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            if self._part is not None:
                self._part.discard()
            if isinstance(error, OSError):
                advice = "The files so far are whole, and `resume=True` continues from them."
                problem = f"WriteOutputs cannot write to {self._folder}: {error.strerror or error}. {advice}"
                raise OSError(error.errno, problem) from error
            raise
