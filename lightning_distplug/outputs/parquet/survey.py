"""Find what a folder has already, and claim it for this job."""

from collections import defaultdict
from typing import NamedTuple

from lightning_distplug.outputs.parquet.folder import Folder, Manifest, loader_of
from lightning_distplug.outputs.parquet.forms import Form
from lightning_distplug.outputs.parquet.index_set import IndexSet
from lightning_distplug.outputs.parquet.tables import INDEX


class Written(NamedTuple):
    """What is on disk of one loader."""

    samples: IndexSet
    files: dict[str, Form]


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


def claim(folder: Folder, resume: bool, replace: bool) -> Survey:
    """Stop earlier jobs from adding files, and return what they have written."""
    if not (resume or replace):
        refuse_outputs(folder)
    earlier = folder.read_manifest()
    own_files(folder, earlier)
    manifest = (
        Manifest(earlier.attempt + 1, earlier.loaders, None if replace else earlier.files) if earlier else Manifest()
    )
    folder.write_manifest(manifest)
    folder.remove_drafts()
    names = own_files(folder, manifest)
    while replace and names:
        folder.remove(names.pop())
    return survey(folder, manifest if names else Manifest(manifest.attempt), names)


def survey(folder: Folder, manifest: Manifest, names: list[str]) -> Survey:
    samples: dict[int, list[IndexSet]] = defaultdict(list)
    files: dict[int, dict[str, Form]] = defaultdict(dict)
    forms: dict[Form, Form] = {}  # one object for equal ones keeps the message to the other ranks short
    for name in names:
        loader = loader_of(name) or 0
        with folder.reading(name) as (file, footer):
            samples[loader].append(IndexSet.of(file.read([INDEX], use_threads=False)[INDEX].to_numpy()))
        files[loader][name] = forms.setdefault(footer.form, footer.form)
    return Survey(manifest, {loader: Written(IndexSet.union(samples[loader]), files[loader]) for loader in files})
