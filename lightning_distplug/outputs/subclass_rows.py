"""The class and attributes of outputs that are a subclass of tensor or array, such as MONAI's `MetaTensor`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_distplug.collectives.agreement import CollectiveError
from lightning_distplug.collectives.metadata import joined_metadata, shuffled_metadata
from lightning_distplug.collectives.payload.copies import moved
from lightning_distplug.collectives.payload.subclasses import Metadata, with_metadata


class Label(NamedTuple):
    """What one batch had beside its plain rows."""

    metadata: Metadata
    rows: int
    padding: int


def labelled_rows(batch: Any, label: Label) -> list[Any]:
    """Take a batch apart. A class that knows its samples shares its metadata out; other rows each get a copy."""
    if label.metadata.samples:
        return list(with_metadata(batch, label.metadata))
    return [moved(with_metadata(row, label.metadata), None) for row in batch]


def metadata_of_all(subject: str, labels: Sequence[Label], per_sample: bool, order: np.ndarray | None) -> Any:
    """Return the metadata of all batches' rows, without padding and in `order`."""
    by_batch = {number: label.metadata for number, label in enumerate(labels)}
    is_real = [np.arange(label.rows) < label.rows - label.padding * per_sample for label in labels]
    rows = np.flatnonzero(np.concatenate(is_real))
    sizes = [label.rows for label in labels]
    try:
        if order is None and len(rows) == sum(sizes):
            return joined_metadata(subject, by_batch, all(label.metadata.samples == label.rows for label in labels))
        return shuffled_metadata(subject, by_batch, sizes, (rows if order is None else rows[order]).tolist())
    except CollectiveError as error:
        raise CollectiveError(str(error).replace("between ranks", "between batches")) from None
