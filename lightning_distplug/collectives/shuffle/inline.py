"""Pack a shuffle's objects and small CPU tensors into each rank's header, and unpack those that arrive."""

import itertools
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import Reader
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.collectives.payload.tensor_bytes import Bytes, host_bytes, wrap_bytes
from lightning_distplug.collectives.shuffle.route import Rows

Payloads = dict[int, list[Bytes]]  # by rank

_LENGTH_BYTES = 8


def pack_objects(objects: Sequence[Any], path: str, out: Rows, payloads: Payloads) -> None:
    order = out.order.tolist()
    for place, start, stop in out.runs():
        content = pickled([objects[row] for row in order[start:stop]], path, refuse_gradients=torch.is_grad_enabled())
        payloads[place] += len(content).to_bytes(_LENGTH_BYTES, "little"), content


def take_pickles(readers: Sequence[Reader], into: Rows) -> list[memoryview]:
    senders = (readers[place] for place, _, _ in into.runs())
    return [reader.take(int.from_bytes(reader.take(_LENGTH_BYTES), "little")) for reader in senders]


def unpack_objects(pickles: Sequence[memoryview], into: Rows) -> list[Any]:
    arrivals = list(itertools.chain.from_iterable(map(pickle.loads, pickles)))
    return [arrivals[index] for index in into.order.argsort().tolist()]


def pack_rows(tensor: Tensor, out: Rows, payloads: Payloads) -> None:
    content = np.asarray(host_bytes(tensor)).reshape(len(out.order), -1).take(out.order, 0).data.cast("B")
    width = len(content) // len(out.order)
    for place, start, stop in out.runs():
        payloads[place].append(content[start * width : stop * width])


def unpack_rows(like: Tensor, readers: Sequence[Reader], into: Rows) -> Tensor:
    if not (count := len(into.order)):
        return torch.empty_like(like)
    width, content = like.nbytes // count, bytearray(like.nbytes)
    arrivals = bytearray().join([readers[place].take((stop - start) * width) for place, start, stop in into.runs()])
    np.ndarray((count, width), np.uint8, content)[into.order] = np.ndarray((count, width), np.uint8, arrivals)
    rows = wrap_bytes(content, like.dtype, like.shape)
    return rows if like.is_cpu else rows.to(like.device)
