"""Find what a folder has already, and claim it for this job."""

from typing import NamedTuple

from lightning_distplug.outputs.parquet.folder import Claim, Folder, Manifest, loader_of
from lightning_distplug.outputs.parquet.forms import Form
from lightning_distplug.outputs.parquet.index_set import IndexSet
from lightning_distplug.outputs.parquet.tables import INDEX


class Written(NamedTuple):
    """What is on disk of one loader."""

    samples: IndexSet
    files: dict[str, Form]
    repeats: int = 0  # of one file's samples in another


class Survey(NamedTuple):
    manifest: Manifest
    by_loader: dict[int, Written]

    def of(self, loader: int) -> Written:
        return self.by_loader.get(loader) or Written(IndexSet.of(), {})


def refuse_outputs(folder: Folder) -> None:
    if names := folder.parquet_files():
        raise ValueError(
            f"{folder} has outputs already, such as {names[0]}. Set `resume=True` to continue them, or name another "
            "folder."
        )


def own_files(folder: Folder, manifest: Manifest | None) -> list[str]:
    names = folder.parquet_files()
    if foreign := [name for name in names if manifest is None or loader_of(name) is None]:
        raise ValueError(
            f"{folder} has Parquet files that are not from this run of WriteOutputs, such as {foreign[0]}. Move "
            "them away, or name another folder."
        )
    return names


def claim(folder: Folder, resume: bool, replace: bool) -> tuple[Claim, Survey]:
    """Stop other jobs from adding files, and return what they have written."""

    def look() -> tuple[Manifest, list[str]]:
        if not (resume or replace):
            refuse_outputs(folder)
        names = own_files(folder, manifest := folder.read_manifest())
        return manifest or Manifest(), names

    look()  # a folder that is refused is left alone
    own = folder.claim()
    earlier, names = look()
    manifest = Manifest(own.attempt, earlier.loaders, None if replace else earlier.files)
    folder.write_manifest(manifest, own)
    while replace and names:
        folder.remove(names.pop())
    found = survey(folder, manifest if names else Manifest(own.attempt), names)
    if repeats := sum(each.repeats for each in found.by_loader.values()):
        raise ValueError(
            f"{folder} has {repeats:,} samples twice, from two jobs or a sampler that repeats some, so it cannot be "
            "resumed. Name another folder."
        )
    return own, found


def survey(folder: Folder, manifest: Manifest, names: list[str]) -> Survey:
    by_loader: dict[int, Written] = {}
    forms: dict[Form, Form] = {}  # one object for equal ones keeps the message to the other ranks short
    for name in names:
        loader = loader_of(name) or 0
        with folder.reading(name) as (file, footer):
            own = IndexSet.of(file.read([INDEX], use_threads=False)[INDEX].to_numpy())
        before, files, repeats = by_loader.get(loader) or Written(IndexSet.of(), {})
        files[name] = forms.setdefault(footer.form, footer.form)
        # At once, since a file has every n-th sample, and only the ranks' files together make long runs.
        samples = IndexSet.union([before, own])
        by_loader[loader] = Written(samples, files, repeats + before.size + own.size - samples.size)
    return Survey(manifest, by_loader)
