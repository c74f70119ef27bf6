"""Agree, then move: every rank checks the same facts, so a mismatch is the same exception everywhere."""

import functools
import hashlib
import itertools
import pickle
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_distplug.collectives.channel import Channel
from lightning_distplug.collectives.group import name_ranks
from lightning_distplug.collectives.payload.pickling import pickled
from lightning_distplug.collectives.payload.tensor_bytes import Bytes

_DIGEST_BYTES = 8
_FAILED = bytes(_DIGEST_BYTES)


class CollectiveError(ValueError):
    """Bad input to a collective. Every rank of the call raises it alike, and the group still works afterwards."""


class Fact(NamedTuple):
    """What all ranks must agree on about one leaf, container or argument."""

    kind: str
    dtype: Any = None
    shape: tuple[int | None, ...] | None = None  # `None` marks the dimension that may differ
    is_placeholder: bool = False  # `tensor([])`: no data, so it goes with any dtype and shape

    def shape_with(self, size: int) -> tuple[int, ...]:
        """Return the shape with `size` in the dimension that may differ; scalars are stacked."""
        return tuple(size if each is None else each for each in self.shape or (None,))


@functools.lru_cache(1024)
def array_fact(kind: str, dtype: Any, shape: tuple[int, ...], axis: int = 0) -> Fact:
    """Describe a tensor or array whose size along `axis` may differ between ranks."""
    return Fact(kind, dtype, (*shape[:axis], None, *shape[axis + 1 :]) if shape else (), shape == (0,))


class Reader:
    """Reads one rank's payload in the order in which it was packed."""

    __slots__ = ("_content", "_read")

    def __init__(self, content: Bytes, start: int) -> None:
        self._content, self._read = content, start

    def take(self, size: int) -> memoryview:
        self._read += size
        return memoryview(self._content)[self._read - size : self._read]


class Agreement(NamedTuple):
    facts: Mapping[str, Fact]  # with what placeholders left open filled in
    numbers: list[tuple[int, ...]]  # each number, from each rank
    messages: list[Bytes]  # from each rank: a header, then its payload
    header_bytes: int

    @property
    def payloads(self) -> list[memoryview]:
        return [memoryview(message)[self.header_bytes :] for message in self.messages]

    def readers(self) -> list[Reader]:
        return list(map(Reader, self.messages, itertools.repeat(self.header_bytes)))


def agree(
    channel: Channel, call: str, facts: Mapping[str, Fact], numbers: Sequence[int], payloads: Sequence[Sequence[Bytes]]
) -> Agreement:
    """Check `facts` across ranks, in one round trip if they match.

    `numbers` (as many on each rank, given equal facts) go to every rank, and `payloads[r]` rides along to rank `r`.
    """
    digest, header_format = _header_format(call, tuple(facts.items()), len(numbers))
    header = header_format.pack(digest, *numbers)
    messages, previous = [], None
    for payload in payloads:
        if payload is not previous:  # a gather sends all ranks the same
            message, previous = bytearray().join([header, *payload]), payload
        messages.append(message)
    replies = channel.swap(messages)
    digests, *columns = _columns(header_format, replies)
    if digests.count(digest) != len(replies):
        facts = _reconcile(channel, call, facts)
    return Agreement(facts, columns, replies, len(header))


def _columns(header_format: struct.Struct, messages: list[Bytes]) -> list[tuple[Any, ...]]:
    """Return each field of the headers, from each rank."""
    if min(map(len, messages)) < header_format.size:  # another call's, so `_reconcile` will raise
        return [()]
    if len(messages[0]) == header_format.size and messages.count(messages[0]) == len(messages):
        return [(field,) * len(messages) for field in header_format.unpack_from(messages[0])]  # as on even data
    return list(zip(*map(header_format.unpack_from, messages), strict=True))


@functools.lru_cache(256)
def _header_format(call: str, facts: tuple[tuple[str, Fact], ...], numbers: int) -> tuple[bytes, struct.Struct]:
    digest = hashlib.blake2b(repr((call, sorted(facts))).encode(), digest_size=_DIGEST_BYTES).digest()
    return digest, struct.Struct(f"<{_DIGEST_BYTES}s{numbers}q")


class preparing:
    """Wrap the local work before an `agree`: if it fails here, the other ranks' `agree` raises the same error."""

    def __init__(self, channel: Channel, call: str) -> None:
        self._channel, self._call = channel, call

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self._channel.swap([_FAILED] * self._channel.size)
            reason = str(error) if isinstance(error, (ValueError, TypeError)) else f"{type(error).__name__}: {error}"
            _reconcile(self._channel, self._call, reason)


def share(channel: Channel, call: str, value: Any) -> list[Any]:
    """Return each rank's small `value`. Follows `preparing`, as `agree` does."""
    with preparing(channel, call):
        payload = [pickled(value, "the data")] if channel.peers else []
    payloads = agree(channel, call, {}, (), [payload] * channel.size).payloads
    return [value if place == channel.me else pickle.loads(payload) for place, payload in enumerate(payloads)]


def send_each(channel: Channel, call: str, messages: Sequence[Bytes]) -> list[memoryview]:
    """Send each rank its message, and return each rank's to us. Follows `preparing`, as `agree` does."""
    return agree(channel, call, {}, (), [[message] for message in messages]).payloads


def header_of(call: str) -> bytes:
    """Return what a message of `call` starts with, if it has no facts and no numbers."""
    return _header_format(call, (), 0)[0]


def reconcile_calls(channel: Channel, call: str) -> None:
    """Call this on a message with another header. It raises what the other ranks' `agree` does, and says why."""
    _reconcile(channel, call, {})


def _reconcile(channel: Channel, call: str, mine: Mapping[str, Fact] | str) -> dict[str, Fact]:
    """Compare all ranks' facts in full; a rank that failed sends its reason in their place."""
    messages = channel.swap([pickle.dumps((call, mine))] * channel.size)
    calls, reports = zip(*map(pickle.loads, messages), strict=True)
    ranks = channel.ranks
    if reasons := {rank: report for rank, report in zip(ranks, reports, strict=True) if isinstance(report, str)}:
        reason, failed = next(iter(_by_value(reasons).items()))
        raise CollectiveError(f"{calls[ranks.index(failed[0])]}: on {name_ranks(failed)}, {reason}")
    require_same("The call", dict(zip(ranks, calls, strict=True)), "Make the same calls in the same order.")
    return {
        path: merge_facts(f"{call}: {path}", {rank: each.get(path) for rank, each in zip(ranks, reports, strict=True)})
        for path in sorted(set().union(*reports))
    }


def merge_facts(subject: str, facts: Mapping[int, Fact | None]) -> Fact:
    """Return the fact that all ranks share, or raise."""
    kinds = {rank: fact.kind if fact else "missing" for rank, fact in facts.items()}
    require_same(subject, kinds, "Pass the same structure and arguments on every rank.")
    known = {rank: fact for rank, fact in facts.items() if fact}
    filled = {rank: fact for rank, fact in known.items() if not fact.is_placeholder}
    dtypes = {rank: str(fact.dtype).removeprefix("torch.") for rank, fact in filled.items()}
    require_same(subject, dtypes, "Cast it to one dtype before the call.")
    shapes = {rank: f"of shape {fact.shape}".replace("None", "*") for rank, fact in filled.items()}
    require_same(subject, shapes, "Only one dimension (*) may differ: pad the others, or pass a list of rows.")
    return next(iter((filled or known).values()))


def require_same(subject: str, values: Mapping[int, str], fix: str) -> None:
    """Raise if the ranks' `values` differ, and say who has which."""
    if len(set(values.values())) > 1:
        sides = [f"{value} on {name_ranks(ranks)}" for value, ranks in _by_value(values).items()]
        raise CollectiveError(f"{subject} is {sides[0]} but {' and '.join(sides[1:5])}. {fix}")


def _by_value(values: Mapping[int, str]) -> dict[str, list[int]]:
    ranks: dict[str, list[int]] = {}
    for rank, value in values.items():
        ranks.setdefault(value, []).append(rank)
    return ranks


NEEDS_GRADIENT, ON_DEVICE, HAS_METADATA = 1, 2, 4


def flags_of(tensor: Tensor, differentiable: bool, on_device: bool) -> int:
    """Return what may differ between ranks, and counts for all if it holds on one."""
    return NEEDS_GRADIENT * (differentiable and tensor.requires_grad) + ON_DEVICE * on_device
