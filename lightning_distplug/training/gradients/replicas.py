"""Check that all ranks hold one model. Each compares a few numbers of every tensor with rank 0's."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import name_ranks

_ELEMENTS = 8  # a sum alone would miss a softmax layer's updates, which add up to 0
_LEAST_TOLERANCE = 1e-4


class Replicas:
    """
    Args:
        trained_parameters: Returns the parameters that must be equal on all ranks now.
    """

    def __init__(
        self, trainer: pl.Trainer, channel: Channel, trained_parameters: Callable[[], dict[str, Tensor]]
    ) -> None:
        self._trainer, self._channel, self._trained_parameters = trainer, channel, trained_parameters
        self._has_warned = False

    def compare(self, call: str) -> None:
        """Raise if a parameter differs, and warn once if a buffer does. All ranks call this."""
        parameters = self._trained_parameters()
        # Without parameters to compare, the replicas are meant to be apart for now, as under local SGD.
        buffers = _broadcast_buffers(self._trainer.strategy.model) if parameters and not self._has_warned else {}
        if (difference := first_difference(self._channel, call, {**parameters, **buffers})) is None:
            return
        name, ranks = difference
        if name not in dict(self._trainer.lightning_module.named_buffers()):
            raise CollectiveError(
                f"After {self._trainer.global_step} optimizer steps, the parameter {name!r} on {name_ranks(ranks)} "
                "differs from rank 0's, so the ranks train different models. The usual causes are a schedule from each "
                "rank's own `len(loader)` (use `trainer.estimated_stepping_batches`), `loss.backward()` in the place "
                "of `self.manual_backward(loss)`, and weights set from a rank's own batch (broadcast them). If it is "
                "to differ, list it in the module's `_ddp_params_and_buffers_to_ignore`. "
                "`uneven_train=False` skips this check."
            )
        self._has_warned = True
        rank_zero_warn(
            f"A training step leaves the buffer {name!r} different on each rank, and DDP overwrites it with rank 0's "
            "before the next step. So if it learns from the batch, as a codebook's moving average does, it learns from "
            "rank 0's data alone. Update it from all ranks' rows, which `lightning_distplug.gather(rows)` returns. If "
            "each rank is to keep its own, list it in the module's `_ddp_params_and_buffers_to_ignore`."
        )


def first_difference(channel: Channel, call: str, tensors: Mapping[str, Tensor]) -> tuple[str, list[int]] | None:
    """Return the first of rank 0's tensors that differs elsewhere, and on which ranks. This waits for the device once.

    A rank that lacks a name agrees on it.
    """
    comparable = {name: each.data for name, each in tensors.items() if _is_comparable(each.data)}
    rows = [_summary(each) for each in comparable.values()]
    own = torch.stack([row.to(rows[0].device) for row in rows]).cpu().numpy() if rows else np.empty((0, 2 + _ELEMENTS))
    # Replicas are mostly equal bit for bit, and then a checksum from each rank is all that has to travel.
    if len(set(share(channel, call, zlib.crc32(own.tobytes())))) == 1:
        return None
    names, first = share(channel, call, None if channel.me else (list(comparable), own))[0]
    row_of = {name: row for row, name in enumerate(comparable)}
    shared = [place for place, name in enumerate(names) if name in row_of]
    tolerances = np.array([_tolerance(comparable[names[place]]) for place in shared])
    differs = ~_alike(first[shared], own[[row_of[names[place]] for place in shared]], tolerances)
    places = share(channel, call, shared[differs.argmax()] if differs.any() else None)
    if (place := min((each for each in places if each is not None), default=None)) is None:
        return None
    return names[place], [rank for rank, theirs in enumerate(places) if theirs == place]


def _broadcast_buffers(ddp: Any) -> dict[str, Tensor]:
    """Return those that DDP overwrites, except normalisation statistics, which everybody expects to be rank 0's."""
    if not getattr(ddp, "broadcast_buffers", False):
        return {}
    layers = ((path, layer) for path, layer in ddp.module.named_modules() if not hasattr(layer, "running_mean"))
    buffers = (each for path, layer in layers for each in layer.named_buffers(path, recurse=False))
    return {name: buffer for name, buffer in buffers if name not in ddp.parameters_to_ignore}


def _is_comparable(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.numel() > 0
    has_numbers = tensor.is_floating_point() or tensor.dtype in (torch.int32, torch.int64)
    return is_plain and has_numbers and tensor.element_size() > 1


def _tolerance(tensor: Tensor) -> float:
    return max(_LEAST_TOLERANCE, torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0)


def _summary(tensor: Tensor) -> Tensor:
    """Return the norm, the sum and some elements, each of these scaled to the norm's size."""
    flat, count = tensor.reshape(-1) if tensor.is_floating_point() else tensor.reshape(-1).float(), tensor.numel()
    elements = flat[:: max(1, count // _ELEMENTS)][:_ELEMENTS].float() * count**0.5
    whole = torch.stack([torch.linalg.vector_norm(flat).float(), flat.sum(dtype=torch.float32)])
    return torch.nn.functional.pad(torch.cat([whole, elements]), (0, _ELEMENTS - len(elements)))


def _alike(first: np.ndarray, other: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
    """Compare the summaries row by row, each within its tolerance of the tensor's norm."""
    relative, norms = tolerances[:, None], np.nan_to_num(first[:, :1], nan=0, posinf=0)
    return np.isclose(other[:, 1:], first[:, 1:], rtol=relative, atol=relative * norms, equal_nan=True).all(1)
