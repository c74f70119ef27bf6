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


def forget_restored_place(dataset: object, depth: int = 3) -> bool:
    """A stream that was given a state would start every later pass there. Return whether `dataset` held one."""
    module = sys.modules.get("datasets.iterable_dataset")
    if module is not None and isinstance(dataset, module.IterableDataset):
        vars(dataset)["_starting_state_dict"] = None
        return True
    parts = getattr(dataset, "__dict__", {}).values() if module is not None and depth else ()
    return sum(forget_restored_place(each, depth - 1) for each in parts if hasattr(each, "state_dict")) > 0
