"""Keep rows that do not count out of statistics and buffers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_distplug.compat.training import STATISTICS, batch_norms


@contextmanager
def rows_withheld(module: nn.Module) -> Iterator[None]:
    """Have each SyncBatchNorm make its collectives with no rows from this rank, and normalise those aside."""
    withheld: list[Tensor] = []

    @torch.compiler.disable
    def withhold(layer: nn.Module, args: tuple[Any, ...]) -> Any:
        withheld.append(args[0])
        # The other ranks send float32 statistics for 16-bit rows, but for no rows torch sends the input's dtype.
        no_rows = args[0][:0].to(torch.promote_types(args[0].dtype, torch.float32))
        return (no_rows, *args[1:]) if layer.training else None

    @torch.compiler.disable
    def hand_back(layer: Any, args: tuple[Any, ...], no_rows: Tensor) -> Tensor | None:
        rows = withheld.pop()
        if not layer.training:
            return None
        if layer.running_mean is not None:
            # Detached, so that the parameters' gradients are ready in the same order as on the other ranks.
            given = layer.running_mean, layer.running_var, layer.weight, layer.bias
            mean, variance, weight, bias = (None if each is None else each.detach().clone() for each in given)
            rows = F.batch_norm(rows, mean, variance, weight, bias, training=False, eps=layer.eps)
        return rows + no_rows.sum().to(rows.dtype)

    with ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, nn.SyncBatchNorm):
                hooks.enter_context(layer.register_forward_pre_hook(withhold))
                hooks.enter_context(layer.register_forward_hook(hand_back, prepend=True))
        yield


@contextmanager
def buffers_kept(module: nn.Module) -> Iterator[None]:
    """Undo what a forward pass does to the buffers."""
    before = [
        (owner, name, buffer, buffer.clone())
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    yield
    for owner, name, buffer, content in before:
        setattr(owner, name, buffer)
        buffer.data.copy_(content)  # autograd need not know: BatchNorm saves them, but does not read them in training


@contextmanager
def running_statistics_kept(module: nn.Module) -> Iterator[None]:
    """BatchNorm still normalises by the batch's own."""
    with ExitStack() as stack:
        for layer in batch_norms(module).values():
            stack.enter_context(STATISTICS.entries(vars(layer), track_running_stats=False))
        yield
