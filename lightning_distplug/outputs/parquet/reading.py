"""Read a finished folder back into what the steps returned."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from lightning_distplug.data.fingerprint import Fingerprint
from lightning_distplug.outputs.parquet.folder import LATEST, Folder, Manifest, loader_of
from lightning_distplug.outputs.parquet.forms import UNKNOWN, merged
from lightning_distplug.outputs.parquet.survey import own_files, survey
from lightning_distplug.outputs.parquet.tables import INDEX, ROOT, Layout, concatenate, rebuild
from lightning_distplug.outputs.rows import take


def read_folder(folder: Folder) -> list[Any]:
    if (latest := folder.read_json(LATEST)) is not None:
        folder = folder / latest["subfolder"]
    if (manifest := folder.read_manifest()) is None:
        raise FileNotFoundError(
            f"{folder} has no run of WriteOutputs. Name the folder that it was given. A copy needs its hidden files."
        )
    names = own_files(folder, manifest)
    if names != manifest.files:
        raise ValueError(f"{folder} is unfinished: {_missing(folder, manifest, names)}. Run again with `resume=True`.")
    return [
        _read_loader(folder, [name for name in names if loader_of(name) == index], loader)
        for index, loader in enumerate(manifest.loaders)
    ]


def _missing(folder: Folder, manifest: Manifest, names: list[str]) -> str:
    found, parts = survey(folder, manifest, names), []
    if lost := sorted(set(manifest.files or ()) - set(names)):
        parts.append(f"it lacks {len(lost)} of its files, such as {lost[0]}, which may be on another machine's disk")
    for index, loader in enumerate(manifest.loaders):
        samples, length = found.of(index).samples, loader["length"]
        if not isinstance(length, int):
            parts.append(f"loader {index} has {samples.size:,} samples, and its end was not reached on every rank")
        elif gaps := samples.gaps(length):
            parts.append(f"loader {index} has {samples.size:,} of {length:,} samples and lacks {gaps}")
    return "; ".join(parts) or ("the job stopped just before its end" if names else "no step has been written")


def _read_loader(folder: Folder, names: list[str], loader: dict[str, Any]) -> Any:
    form, indices, ranks, start = UNKNOWN, [], [], 0
    places: dict[str, list[np.ndarray]] = defaultdict(list)  # of each leaf's values, among all rows
    pieces: dict[str, list[Any]] = defaultdict(list)
    for name in sorted(names, key=_as_written):
        with folder.reading(name) as (file, footer):
            form, layout = merged(form, footer.form, ROOT), Layout(footer.form)
            empty = {path: iter(shapes) for path, shapes in footer.empty_shapes.items()}
            for group in range(file.num_row_groups):
                for batch in file.read_row_group(group, use_threads=False).to_batches():
                    for path, present, values in layout.decode(batch, empty):
                        places[path].append(start + present)
                        pieces[path].append(values)
                    indices.append(batch.column(INDEX).to_numpy().copy())
                    ranks.append(np.full(len(batch), footer.rank, np.int32))
                    start += len(batch)
    if not indices:
        return None
    keys = np.concatenate(indices)
    if not loader["spans_ranks"] and _overlap(keys, np.concatenate(ranks)):
        keys = np.concatenate(ranks)
    leaves = {}
    for path in list(pieces):
        leaves[path] = take(concatenate(pieces.pop(path)), keys[np.concatenate(places[path])].argsort(kind="stable"))
    return rebuild(form, leaves)


def fingerprint_files(folder: Folder, names: list[str]) -> Hashable:
    """Return a fingerprint of the outputs in these files, wherever one file ends and the next begins."""
    fingerprint = Fingerprint()
    for name in names:
        with folder.reading(name) as (file, footer):
            layout, empty = Layout(footer.form), {path: iter(each) for path, each in footer.empty_shapes.items()}
            for batch in file.iter_batches(1024, use_threads=False):
                for path, _, values in layout.decode(batch, empty):
                    for row in values:
                        fingerprint.add([path, row])
    return fingerprint.value if names else 0


def _as_written(name: str) -> list[int]:
    return [int(number) for number in name.removesuffix(".parquet").split("-")[-3:]]


def _overlap(indices: np.ndarray, ranks: np.ndarray) -> bool:
    """Return whether two ranks used one number, as they do when each numbers a dataset of its own."""
    order = indices.argsort(kind="stable")
    return bool(((np.diff(indices[order]) == 0) & (np.diff(ranks[order]) != 0)).any())
