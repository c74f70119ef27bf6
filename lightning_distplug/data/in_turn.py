"""A loop of the user's own over a sharded model. Ranks that have ended theirs lend their shards to the others."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.sharded import (
    Unit,
    lend_shards,
    live_units,
    reporting_gathers,
    reshard,
    watching_gathers,
)

HAS_PEERS = ContextVar("has_peers", default=False)  # whether other ranks must get this one's samples

_CALL = "shard"


class InTurn:
    """`loader`, for ranks that have different numbers of batches."""

    def __init__(self, loader: Iterable[Any], channel: Channel) -> None:
        self.loader, self._channel = loader, channel

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        channel, are_apart = self._channel, False
        self._has_failed = False
        with reporting_gathers():
            try:
                for batch in self.loader:
                    are_apart = are_apart or not all(share(channel, _CALL, True))
                    with watching_gathers(self._ask) if are_apart else nullcontext():
                        yield batch
            finally:  # also after a `break`
                if not self._has_failed and (are_apart or any(share(channel, _CALL, False))):
                    self._ask(None)
                    reshard(live_units())

    def _ask(self, unit: Unit | None) -> None:
        """Return when all ranks gather `unit`, or with `None` when none needs another."""
        units = live_units()
        own = None if unit is None else units.index(unit)
        while True:
            wishes = share(self._channel, _CALL, (own, torch.is_grad_enabled()))
            chosen, may_train = next((each for each in wishes if each[0] is not None), (None, False))
            if may_train:
                self._has_failed = True
                raise CollectiveError(
                    "shard: the ranks have different numbers of batches, and a sharded model needs all of them in a "
                    "backward pass. Put the loop under `torch.no_grad()`."
                )
            if chosen == own:
                return
            lend_shards(units[chosen])  # type: ignore[index]
