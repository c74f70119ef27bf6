"""A batch of sparse samples."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(eq=False)  # not frozen, or Lightning could not move it to a device
class Voxels:
    """A sparse batch, as MinkowskiEngine and spconv take it. `shuffle` moves whole samples and renumbers them.

    Attributes:
        coords: Shape `(points, columns)`. `coords[:, batch_column]` is the sample that each point belongs to.
        features: Shape `(points, ...)`.
        batch_size: The number of samples, those without points included.
        batch_column: The column of `coords` that holds the sample number.
    """

    coords: Tensor
    features: Tensor
    batch_size: int
    batch_column: int = 0
