"""One run's files, on any fsspec filesystem.

    part-<first index>-<attempt>-<rank>-<number>.parquet    under dataloader_idx=<n>/ if there are several loaders
    .outputs.json    the manifest: what the loaders are and, once the run has finished, which files it has
    .claims/         an empty file for the job that writes here; of several, the last by name has the folder
    .latest.json     in a folder of several runs, the subfolder of the last

A file is written under a hidden name and then renamed. Parquet readers pass over hidden files.
"""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]
from fsspec import AbstractFileSystem  # type: ignore[import-untyped]
from fsspec.core import url_to_fs  # type: ignore[import-untyped]
from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]

from lightning_distplug.outputs.parquet.arrays import EmptyShapes
from lightning_distplug.outputs.parquet.forms import Form

VERSION = 1
MANIFEST, LATEST = ".outputs.json", ".latest.json"

_FOOTER_KEY = "lightning_distplug"
_DRAFT, _CLAIMS = ".draft-", ".claims"
_OBJECT_STORES = {"s3", "gs", "abfs", "oss"}
_PART = re.compile(r"(?:dataloader_idx=(\d+)/)?part--?\d+-\d+-\d+-\d+\.parquet")


@dataclass
class Manifest:
    attempt: int = 0  # rises with each job that writes here
    loaders: list[dict[str, Any]] = field(default_factory=list)
    files: list[str] | None = None


class Claim(NamedTuple):
    attempt: int
    job: str

    @property
    def path(self) -> str:
        return f"{_CLAIMS}/{self.attempt}-{self.job}"


class Footer(NamedTuple):
    form: Form
    empty_shapes: EmptyShapes
    rank: int

    def as_metadata(self) -> dict[str, str]:
        return {_FOOTER_KEY: json.dumps({"version": VERSION, **self._asdict()})}


class Folder:
    def __init__(self, url: str) -> None:
        self.url = url
        self._fs, self._path = url_to_fs(url)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.url.rstrip('/')}/{name}") if name else self

    def __str__(self) -> str:
        return repr(self.url)

    def parquet_files(self) -> list[str]:
        """Return the names of all that a Parquet reader would take in, subfolders included."""
        return [name for name in self._names() if name.endswith(".parquet")]

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._at(name))

    def claim(self) -> Claim:
        """Take the folder over from every job that has claimed it before."""
        manifest, earlier = self.read_manifest(), self._claims()
        attempts = [each.attempt for each in (manifest, *earlier) if each is not None]
        claim = Claim(max(attempts, default=-1) + 1, uuid.uuid4().hex)
        self._make_folder(self._at(_CLAIMS))
        self._fs.pipe_file(self._at(claim.path), b"")
        drafts = [name for name in self._names() if name.rpartition("/")[2].startswith(_DRAFT)]
        self._require(claim)  # so none of those is a later job's
        for name in [*drafts, *(each.path for each in earlier)]:
            self.remove(name)
        return claim

    @contextlib.contextmanager
    def holding(self, claim: Claim) -> Iterator[None]:
        """Publish a draft in here. A later job makes its claim, removes all drafts, and only then looks."""
        self._require(claim)
        try:
            yield
        except FileNotFoundError:
            self._require(claim)
            raise

    def _require(self, claim: Claim) -> None:
        """Ranks can outlive a killed rank 0, and two jobs can start together."""
        if max(self._claims(), default=claim) > claim:
            raise ValueError(f"a later job has taken over {self}, so this one stops.")

    def _claims(self) -> list[Claim]:
        self._fs.invalidate_cache()
        names = (re.search(r"/(\d+)-([0-9a-f]{32})$", path) for path in self._fs.find(self._at(_CLAIMS)))
        return [Claim(int(match[1]), match[2]) for match in names if match]

    def read_manifest(self) -> Manifest | None:
        content = self.read_json(MANIFEST)
        return None if content is None else Manifest(**content)

    def write_manifest(self, manifest: Manifest, claim: Claim) -> None:
        with self.holding(claim):
            self.write_json(MANIFEST, asdict(manifest))

    def read_json(self, name: str) -> dict[str, Any] | None:
        self._fs.invalidate_cache()
        try:
            return self._versioned(self._fs.cat_file(self._at(name)), name)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        draft = self.draft()
        try:
            draft.file.write(json.dumps({"version": VERSION, **content}, indent=1).encode())
            draft.close()
            self.publish(draft, name)
        except BaseException:
            self.discard(draft)
            raise

    def draft(self) -> "Draft":
        self._make_folder(self._path)
        name = f"{_DRAFT}{uuid.uuid4().hex}"
        return Draft(name, self._fs.open(self._at(name), "wb"), isinstance(self._fs, LocalFileSystem))

    def publish(self, draft: "Draft", name: str) -> None:
        self._make_folder(self._at(name).rpartition("/")[0])
        if type(self._fs).mv is AbstractFileSystem.mv:  # which would copy too, but take the paths for patterns
            self._fs.cp_file(self._at(draft.name), self._at(name))
            self.remove(draft.name)
        else:
            self._fs.mv(self._at(draft.name), self._at(name))

    def _make_folder(self, path: str) -> None:
        protocols = [self._fs.protocol] if isinstance(self._fs.protocol, str) else self._fs.protocol
        if not _OBJECT_STORES.isdisjoint(protocols):  # these need none, and would try to create the bucket
            return
        # So may another. If it does need the folder, the write that follows fails.
        with contextlib.suppress(*() if isinstance(self._fs, LocalFileSystem) else (PermissionError,)):
            self._fs.makedirs(path, exist_ok=True)

    def discard(self, draft: "Draft") -> None:
        with contextlib.suppress(OSError):
            draft.file.close()
        with contextlib.suppress(OSError):
            self.remove(draft.name)

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[tuple[pq.ParquetFile, Footer]]:
        with self._fs.open(self._at(name), "rb") as file:
            try:
                part = pq.ParquetFile(file, pre_buffer=False)
                text = (part.metadata.metadata or {})[_FOOTER_KEY.encode()]
            except (pa.ArrowInvalid, KeyError) as error:
                raise ValueError(
                    f"{name} in {self} is damaged, or was rewritten by another program. Delete it, and run again "
                    "with `resume=True`."
                ) from error
            footer = self._versioned(text, name)
            yield part, Footer(Form.from_json(footer["form"]), footer["empty_shapes"], footer["rank"])

    def _versioned(self, text: bytes, name: str) -> dict[str, Any]:
        content = json.loads(text)
        if (version := content.pop("version")) > VERSION:
            raise ValueError(
                f"{name} in {self} has format {version}, and this lightning-distplug reads up to {VERSION}. Upgrade it."
            )
        return content

    def _names(self) -> list[str]:
        self._fs.invalidate_cache()
        return sorted(path.removeprefix(self._at("")) for path in self._fs.find(self._path))

    def _at(self, name: str) -> str:
        return f"{self._path.rstrip('/')}/{name}"


class Draft(NamedTuple):
    name: str
    file: Any
    is_local: bool

    def close(self) -> None:
        if self.is_local:  # or a power cut could leave the new name on half a file
            self.file.flush()
            os.fsync(self.file.fileno())
        self.file.close()


def loader_of(name: str) -> int | None:
    """Return the loader that a file is from, or `None` if it is not one of ours."""
    match = _PART.fullmatch(name)
    return None if match is None else int(match[1] or 0)


def rank_of(name: str) -> int:
    """Return the rank that wrote one of our files."""
    return int(name.split("-")[-2])
