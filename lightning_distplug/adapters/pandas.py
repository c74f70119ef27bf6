"""pandas' data frames and series."""

import sys
from collections.abc import Sequence
from typing import Any


def is_frame(value: object) -> bool:
    module = sys.modules.get("pandas")
    return module is not None and isinstance(value, module.DataFrame | module.Series)


def frame_rows(frame: Any, positions: Sequence[int]) -> list[Any]:
    """Return the values in some rows as Python's objects. The frame's index is left out."""
    return frame.iloc[list(positions)].to_numpy(dtype=object).tolist()
