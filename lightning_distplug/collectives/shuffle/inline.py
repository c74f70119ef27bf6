"""Pack a shuffle's objects and small tensors into a parcel for each rank, and unpack those that arrive."""

import itertools
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distplug.collectives.agreement import Parcel
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.collectives.payload.tensor_bytes import Bytes, host_array, on, wrap_bytes
from lightning_distplug.collectives.shuffle.route import Rows

_LENGTH_BYTES = 8


def pack_objects(objects: Sequence[Any], path: str, out: Rows, parcels: Sequence[list[Bytes]]) -> None:
    for parcel, rows in zip(parcels, out.by_rank(), strict=True):
        if rows:
            content = pickled([objects[row] for row in rows], path, refuse_gradients=torch.is_grad_enabled())
            parcel += len(content).to_bytes(_LENGTH_BYTES, "little"), content


def take_pickles(parcels: Sequence[Parcel], into: Rows) -> list[memoryview]:
    senders = itertools.compress(parcels, into.counts())
    return [parcel.take(int.from_bytes(parcel.take(_LENGTH_BYTES), "little")) for parcel in senders]


def unpack_objects(pickles: Sequence[memoryview], into: Rows) -> list[Any]:
    arrivals = list(itertools.chain.from_iterable(map(pickle.loads, pickles)))
    return [arrivals[index] for index in into.order.argsort().tolist()]


def pack_rows(tensor: Tensor, out: Rows, parcels: Sequence[list[Bytes]]) -> None:
    content = host_array(tensor).reshape(len(out.order), -1).take(out.order, 0).data.cast("B")
    width = len(content) // len(out.order)
    for parcel, (start, stop) in zip(parcels, itertools.pairwise(out.bounds), strict=True):
        parcel.append(content[start * width : stop * width])


def unpack_rows(like: Tensor, parcels: Sequence[Parcel], into: Rows) -> Tensor:
    if not (count := len(into.order)):
        return torch.empty_like(like)
    width, arrivals, content = like.nbytes // count, bytearray(), bytearray(like.nbytes)
    for parcel, (start, stop) in zip(parcels, itertools.pairwise(into.bounds), strict=True):
        arrivals += parcel.take((stop - start) * width)
    np.ndarray((count, width), np.uint8, content)[into.order] = np.ndarray((count, width), np.uint8, arrivals)
    return on(wrap_bytes(content, like.dtype, like.shape), like.device)
