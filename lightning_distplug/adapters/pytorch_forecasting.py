"""pytorch-forecasting, whose `predict()` takes its result from a callback instead of from the Trainer."""

import sys
from typing import Any

_LISTS = "_output", "_decode_lengths", "_x_list", "_index", "_y"


def lists_of_batches(callback: object) -> list[list[Any]]:
    """Return the lists in which `callback` keeps an entry for each batch, if it is that callback."""
    library = sys.modules.get("pytorch_forecasting")
    if library is None or not any(
        cls.__name__ == "PredictCallback" and cls.__module__.startswith(library.__name__)
        for cls in type(callback).__mro__
    ):
        return []
    return [vars(callback)[name] for name in _LISTS if name in vars(callback)]
