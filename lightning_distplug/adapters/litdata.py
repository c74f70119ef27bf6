"""litdata, whose streams drop samples by default once there are several ranks."""

from typing import Any


def drops_samples(loader: Any) -> bool:
    dataset = getattr(loader, "dataset", loader)
    if not any(cls.__module__.startswith("litdata.") for cls in type(dataset).__mro__):
        return False
    parts = vars(dataset).get("_datasets", [dataset])  # of a combined or a parallel dataset
    return any(getattr(each, "drop_last", False) for each in parts)
