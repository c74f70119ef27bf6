"""Hugging Face's `datasets`."""

import sys
from collections.abc import Sequence
from typing import Any


def is_table(dataset: object) -> bool:
    module = sys.modules.get("datasets.arrow_dataset")
    return module is not None and isinstance(dataset, module.Dataset)


def stored_rows(dataset: Any, indices: Sequence[int]) -> list[dict[str, Any]]:
    """Return rows as they are stored, with no transform and no decoding."""
    return dataset.with_format("arrow")[list(indices)].to_pylist()
