"""litdata, whose streams drop samples by default once there are several ranks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_distplug.compat.patches import Patch

_DROP_LAST = Patch(
    "`drop_last` of litdata's datasets",
    "exact evaluation of one",
    "It would drop samples to give all ranks equally many batches.",
)


@contextmanager
def every_sample_kept(loader: Any) -> Iterator[None]:
    dataset = getattr(loader, "dataset", loader)
    with ExitStack() as stack:
        if any(cls.__module__.startswith("litdata.") for cls in type(dataset).__mro__):
            for each in vars(dataset).get("_datasets", [dataset]):  # of a combined or a parallel dataset
                if getattr(each, "drop_last", False):
                    stack.enter_context(_DROP_LAST.set(each, "drop_last", False))
                    each.shuffler = None  # it is made on first use, with a copy of that option
                    stack.callback(setattr, each, "shuffler", None)
        yield
