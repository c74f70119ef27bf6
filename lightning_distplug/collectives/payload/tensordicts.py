"""A `TensorDict` is structure whose batch size follows from its entries. Non-tensor entries are lists of rows."""

import sys
from typing import Any, NamedTuple

from torch import Tensor


class _Form(NamedTuple):
    batch_size: tuple[int, ...]
    names: list[Any]
    is_locked: bool
    has_device: bool
    is_uniform: dict[Any, bool]  # for each entry that is no tensor: it held one value for the whole batch


class LooseTensorDict(dict[str, Any]):
    """Entries that no `TensorDict` can hold, such as ragged rows. Refilled with tensors, it is one again."""

    form: _Form


def is_tensordict(node: Any) -> bool:
    library = sys.modules.get("tensordict")  # never imported for our sake
    if isinstance(node, LooseTensorDict):
        return True
    return library is not None and not isinstance(node, type) and library.is_tensor_collection(node)


def entries(node: Any) -> dict[str, Any]:
    if isinstance(node, LooseTensorDict):
        return node
    stored = {key: node.get(key) for key in node.keys()}  # noqa: SIM118  it iterates over samples
    return {key: entry.tolist() if _is_non_tensor(entry) else entry for key, entry in stored.items()}


def refilled(container: Any, children: list[Any]) -> Any:
    import tensordict

    form = container.form if isinstance(container, LooseTensorDict) else _form_of(container)
    loose = LooseTensorDict(zip(container.keys(), children, strict=True))
    loose.form, dims = form, len(form.batch_size)
    shapes, devices = [], set()
    for key, child in loose.items():
        fitting: Any = (list if dims else object) if key in form.is_uniform else (Tensor, tensordict.TensorDict)
        if not isinstance(child, fitting):
            return loose
        if key in form.is_uniform:
            shapes.append((len(child),) if dims else ())
        elif isinstance(child, Tensor) or not child.is_empty():
            shapes.append(tuple(child.shape[:dims]))
            devices.add(child.device)
    if len(set(shapes)) > 1 or (shapes and len(shapes[0]) < dims):
        return loose
    batch_size = shapes[0] if shapes else form.batch_size
    filled = {key: _entry(child, form.is_uniform.get(key), batch_size) for key, child in loose.items()}
    device = devices.pop() if form.has_device and len(devices) == 1 else None
    fresh = tensordict.TensorDict(filled, batch_size, device, form.names if any(form.names) else None)
    return fresh.lock_() if form.is_locked else fresh


def _form_of(node: Any) -> _Form:
    import tensordict

    if type(node) is not tensordict.TensorDict:
        raise TypeError("only a plain TensorDict can, which its `to_tensordict()` makes")
    keys = [key for key in node.keys() if _is_non_tensor(node.get(key))]  # noqa: SIM118
    if keys and node.batch_dims > 1:
        raise TypeError(f"{keys[0]!r} is no tensor, which needs one batch dimension")
    is_uniform = {key: isinstance(node.get(key), tensordict.NonTensorData) for key in keys}
    return _Form(tuple(node.batch_size), list(node.names), node.is_locked, node.device is not None, is_uniform)


def _is_non_tensor(entry: Any) -> bool:
    return sys.modules["tensordict"].utils.is_non_tensor(entry)


def _entry(child: Any, is_uniform: bool | None, batch_size: tuple[int, ...]) -> Any:
    from tensordict import NonTensorData, NonTensorStack, TensorDict

    if is_uniform is None:
        return TensorDict({}, batch_size) if isinstance(child, TensorDict) and child.is_empty() else child
    if not batch_size:
        return NonTensorData(child)
    if not child or (is_uniform and all(each is child[0] or (each == child[0]) is True for each in child)):
        return NonTensorData(child[0] if child else None, batch_size=batch_size)
    return NonTensorStack(*map(NonTensorData, child))
