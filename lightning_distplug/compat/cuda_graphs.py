"""The memory of Inductor's CUDA graphs. What they return lies in it, and is overwritten when a new step starts.

Unless it is told, torch takes each call of a compiled function for a new step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def copied_out(outputs: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, outputs)


def move_gradients_out(module: nn.Module) -> None:
    if parameters := [each for each in module.parameters() if each.grad is not None and not each.grad.is_sparse]:
        with torch.inference_mode(False), torch.no_grad():
            copies = torch._foreach_mul([each.grad for each in parameters], 1)  # type: ignore[misc]
        for parameter, copy in zip(parameters, copies, strict=True):
            parameter.grad = copy


@contextmanager
def marking_steps() -> Iterator[None]:
    """After one mark, torch would wait for the next for ever, also in the user's own graphs."""
    from torch._inductor.cudagraph_trees import MarkStepBox

    was_marked = MarkStepBox.mark_step_counter != 0
    torch.compiler.cudagraph_mark_step_begin()
    try:
        yield
    finally:
        if not was_marked:
            MarkStepBox.mark_step_counter = 0
