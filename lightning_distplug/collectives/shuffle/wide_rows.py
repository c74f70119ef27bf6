"""On the CPU, a wide row goes from its place to its place in a transfer of its own, and so is never copied."""

from torch import Tensor

from lightning_distplug.collectives.payload.tensor_bytes import as_bytes, row_bytes
from lightning_distplug.collectives.shuffle.route import Rows

_WIDE_ROW_BYTES = 128 << 10  # from here, a transfer for each row costs the CPU less than sorting rows by rank


def has_wide_rows(tensor: Tensor) -> bool:
    return tensor.is_cpu and row_bytes(tensor) >= _WIDE_ROW_BYTES


def row_by_row(tensor: Tensor, ends: Rows) -> list[tuple[int, Tensor]]:
    """Return each row's bytes, with the rank at its other end."""
    rows, order = as_bytes(tensor).view(len(tensor), row_bytes(tensor)).unbind(), ends.order.tolist()
    return [(place, rows[row]) for place, start, stop in ends.runs() for row in order[start:stop]]
