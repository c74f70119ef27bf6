"""One run of a loop into one folder. The ranks meet before its steps and after them, and no output travels."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lightning_distplug.collectives.agreement import CollectiveError, preparing, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.copies import without_copies
from lightning_distplug.collectives.group import Group
from lightning_distplug.outputs.parquet.folder import LATEST, MANIFEST, Claim, Folder, Manifest, loader_of, rank_of
from lightning_distplug.outputs.parquet.forms import UNKNOWN, merged
from lightning_distplug.outputs.parquet.loader_rows import LoaderRows
from lightning_distplug.outputs.parquet.part_writer import PartWriter
from lightning_distplug.outputs.parquet.reading import fingerprint_files
from lightning_distplug.outputs.parquet.survey import Survey, claim, refuse_outputs
from lightning_distplug.outputs.parquet.tables import ROOT, Layout
from lightning_distplug.outputs.reader import copies_among
from lightning_distplug.outputs.sources import Source, describe

_log = logging.getLogger(__name__)

_CALL = "WriteOutputs"
_MUST_MATCH = {
    "own_ranks": "number of ranks that each had their own share",
    "length": "dataset's length",
    "stream_order": "batch size and worker count, which decide a stream's order,",
}
_HARMLESS = {"weights": "an unused layer that starts at random", "data": "files that have moved"}
_Result = TypeVar("_Result")


def _on_all(group: Group, work: Callable[[], _Result]) -> list[_Result]:
    """Return each rank's result, or raise on all if it fails on one."""
    channel = Channel.open(group)
    with preparing(channel, _CALL):
        result = work()
    return share(channel, _CALL, result)


def _on_first(group: Group, rank: int, work: Callable[[], _Result]) -> _Result:
    return _on_all(group, lambda: None if rank else work())[0]  # type: ignore[return-value]


def require_empty(url: str, subfolder: str, group: Group, rank: int) -> None:
    _on_first(group, rank, lambda: refuse_outputs(Folder(url) / subfolder))


class FolderRun:
    """Making one claims the folder. `replace` deletes what an earlier run wrote there.

    Attributes:
        found: What the folder had by then.
    """

    def __init__(self, url: str, subfolder: str, group: Group, rank: int, *, resume: bool, replace: bool) -> None:
        root = Folder(url)
        self._folder, self._group, self._rank = root / subfolder, group, rank
        self._loaders: list[LoaderRows] = []

        def take_over() -> tuple[Claim, Survey]:
            if subfolder and root.read_manifest() is not None and root.parquet_files():
                raise ValueError(f"{root} has the outputs of a WriteOutputs with other stages. Name another folder.")
            found = claim(self._folder, resume, replace)
            if subfolder:
                root.write_json(LATEST, {"subfolder": subfolder})
            else:
                root.remove(LATEST)
            return found

        self._claim, self.found = _on_first(group, rank, take_over)
        self._manifest = self.found.manifest

    @property
    def new_samples(self) -> int:
        return sum(loader.new for loader in self._loaders)

    def start(self, sources: Sequence[Source], rows_per_file: int | None, weights: str | None) -> int | None:
        """Check that the folder is from these loaders and weights. Return the job's samples, if they can be told."""
        by_loader = list(zip(*_on_all(self._group, lambda: [source.facts() for source in sources]), strict=False))
        loaders, earlier = [{**describe(facts), "weights": weights} for facts in by_loader], self._manifest

        def note_loaders() -> None:
            if self.found.by_loader:
                self._require_same_loaders(earlier.loaders, loaders)
            self._write_manifest()

        self._manifest = Manifest(earlier.attempt, loaders, earlier.files)
        _on_first(self._group, self._rank, note_loaders)
        for index, source in enumerate(sources):
            prefix = f"dataloader_idx={index}/" if len(sources) > 1 else ""
            writer = PartWriter(self._folder, prefix, self._claim, self._rank, rows_per_file)
            self._loaders.append(LoaderRows(source, self.found.of(index), writer))
        planned = []
        for source, by_rank in zip(sources, by_loader, strict=True):
            writing = without_copies({rank: facts.replica for rank, facts in enumerate(by_rank)}, lambda *_: True)
            source.is_copy = self._rank not in writing
            planned += [by_rank[rank].planned for rank in writing]
        return None if None in planned else sum(planned)

    def add(self, output: Any, batch: Any, index: int) -> None:
        loader = self._loaders[index]
        if loader.source.is_copy:
            return
        if not loader.steps:
            for earlier in self._loaders[:index]:
                earlier.writer.end_file()
        try:
            loader.add(output, batch)
        except ValueError as error:
            if loader.steps:  # the other ranks may be hours from their end
                raise ValueError(f"{_CALL}: {error}") from error
            # A first step is nearly always refused on all ranks that have one. Meeting lets the others hear it too.
            _log.error("%s: %s", _CALL, error)
            Channel.open(self._group)
            raise CollectiveError(f"{_CALL}: {error}") from error

    def finish(self) -> int:
        """Mark the folder as finished, once all ranks' files are whole. Return how many samples this run added."""

        def close() -> list[Any]:
            for loader in self._loaders:
                loader.writer.close()
            return [(loader.form, loader.met + loader.source.skipped, loader.new) for loader in self._loaders]

        by_loader = list(zip(*_on_all(self._group, close), strict=True))

        def settle() -> list[str]:
            pairs = zip(self._loaders, by_loader, strict=True)
            return [name for loader, reports in pairs for name in self._settle(loader, reports)]

        files = sorted(name for names in _on_all(self._group, settle) for name in names)
        self._manifest.files = self._without_copies(files)
        _on_first(self._group, self._rank, self._write_manifest)
        return sum(new for reports in by_loader for *_, new in reports)

    def abandon(self) -> None:
        """Keep what this rank has computed, if that is possible. The run's own error is the one to show."""
        for loader in self._loaders:
            with contextlib.suppress(Exception):
                loader.writer.close()

    def _settle(self, loader: LoaderRows, reports: Sequence[Any]) -> list[str]:
        """Give this rank's files of a loader the types that all ranks' have, and return their names."""
        forms, met, _ = zip(*reports, strict=True)
        if sum(met) != loader.written.samples.size:
            raise ValueError(
                f"{self._folder} had {loader.written.samples.size:,} samples, but this run drew them {sum(met):,} "
                "times. To resume, a loader must draw the same samples in each run, each once. Name another folder."
            )
        layout = Layout(functools.reduce(lambda first, second: merged(first, second, ROOT), forms, UNKNOWN))
        files = {**({} if self._rank else loader.written.files), **loader.writer.files}
        for name, form in files.items():
            if merged(form, layout.form, ROOT) != form:
                loader.writer.rewrite(name, layout)
        return list(files)

    def _without_copies(self, files: list[str]) -> list[str]:
        """Delete the files of ranks that have turned out to hold another's samples, with the same outputs."""
        by_rank = _on_all(self._group, lambda: [loader.source.fingerprint for loader in self._loaders])
        for index, samples in enumerate(zip(*by_rank, strict=True)):
            if len(without_copies(dict(enumerate(samples)), lambda *_: True)) == len(samples):
                continue
            own = [name for name in files if (loader_of(name), rank_of(name)) == (index, self._rank)]
            outputs = _on_all(self._group, functools.partial(fingerprint_files, self._folder, own))
            copies = copies_among(samples, outputs, _CALL)
            _on_all(self._group, functools.partial(self._remove, own if self._rank in copies else []))
            files = [name for name in files if loader_of(name) != index or rank_of(name) not in copies]
        return files

    def _remove(self, names: list[str]) -> None:
        for name in names:
            self._folder.remove(name)

    def _write_manifest(self) -> None:
        self._folder.write_manifest(self._manifest, self._claim)

    def _require_same_loaders(self, before: list[dict[str, Any]], now: list[dict[str, Any]]) -> None:
        changes = [("number of loaders", len(before), len(now))]
        for index, (old, new) in enumerate(zip(before, now, strict=False)):
            changes += [(f"{what} in loader {index}", old[key], new[key]) for key, what in _MUST_MATCH.items()]
        for what, old_value, new_value in changes:
            if old_value != new_value:
                raise ValueError(
                    f"{self._folder} is from other data: the {what} was {old_value}, and is now {new_value}. Resume "
                    "as it was written, or name another folder."
                )
        for (old, new), key in itertools.product(zip(before, now, strict=True), ("weights", "data")):
            if old.get(key) is not None and old[key] != new[key]:
                raise ValueError(
                    f"{self._folder} was written with other {key}, and resuming would mix two runs' rows. Name another "
                    f"folder. If the difference cannot change any output, as with {_HARMLESS[key]}, delete the "
                    f"entries {key!r} from {MANIFEST}."
                )
