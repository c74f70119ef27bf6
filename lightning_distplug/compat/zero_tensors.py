"""Autograd gives some gradients, such as that of `sgn`, as zeros that have no memory."""

from torch import Tensor


def with_memory(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor._is_zerotensor() else tensor
