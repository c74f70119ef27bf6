"""Check that all ranks hold one model."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import name_ranks

_ELEMENTS = 8  # a sum alone would miss a softmax layer's updates, which add up to 0
_LEAST_TOLERANCE = 1e-4


def require_one_model(channel: Channel, call: str, parameters: Mapping[str, Tensor], step: int) -> None:
    """All ranks call this. It waits for the device once."""
    comparable = {name: each.data for name, each in parameters.items() if _is_comparable(each.data)}
    rows = [_summary(each) for each in comparable.values()]
    table = torch.stack([row.to(rows[0].device) for row in rows]).cpu().numpy() if rows else ()
    first, *others = share(channel, call, dict(zip(comparable, table, strict=True)))
    for name, summary in first.items():
        tolerance = max(_LEAST_TOLERANCE, torch.finfo(comparable[name].dtype).eps if name in comparable else 0)
        ranks = [rank for rank, each in enumerate(others, 1) if not _alike(summary, each.get(name, summary), tolerance)]
        if ranks:
            raise CollectiveError(
                f"After {step} optimizer steps, the parameter {name!r} on {name_ranks(ranks)} differs from rank 0's, "
                "so the ranks train different models. The usual causes are a schedule from each rank's own "
                "`len(loader)` (use `trainer.estimated_stepping_batches`), `loss.backward()` in the place of "
                "`self.manual_backward(loss)`, and weights set from a rank's own batch (broadcast them). If it is to "
                "differ, list it in the module's `_ddp_params_and_buffers_to_ignore`. "
                "`uneven_train=False` skips this check."
            )


def _is_comparable(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
    return is_plain and tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0


def _summary(tensor: Tensor) -> Tensor:
    """Return the norm, the sum and some elements, each of these scaled to the norm's size."""
    flat, count = tensor.reshape(-1), tensor.numel()
    elements = flat[:: max(1, count // _ELEMENTS)][:_ELEMENTS].float() * count**0.5
    whole = torch.stack([torch.linalg.vector_norm(flat).float(), flat.sum(dtype=torch.float32)])
    return torch.nn.functional.pad(torch.cat([whole, elements]), (0, _ELEMENTS - len(elements)))


def _alike(first: np.ndarray, other: np.ndarray, tolerance: float) -> bool:
    scale = first[0] if np.isfinite(first[0]) else 0
    return np.allclose(other[1:], first[1:], rtol=tolerance, atol=tolerance * scale, equal_nan=True)
