"""A loop of the user's own over a sharded model. Ranks that have ended theirs lend their shards to the others."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from lightning_distplug.collectives.agreement import CollectiveError, share
from lightning_distplug.collectives.channel import Channel
from lightning_distplug.compat.sharded import Unit, reporting_gathers, watching_gathers
from lightning_distplug.data.layer_turns import end_turns, number_of, take_turn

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
                    end_turns()

    def _ask(self, unit: Unit | None) -> None:
        """Return when all ranks gather `unit`. With `None`, lend this rank's shards until no rank needs a layer."""
        own = None if unit is None else number_of(unit)
        while True:
            reports = share(self._channel, _CALL, (own, torch.is_grad_enabled()))
            wishes = {rank: wish for rank, (wish, _) in enumerate(reports) if wish is not None}
            if any(may_train for wish, may_train in reports if wish is not None):
                self._has_failed = True
                raise CollectiveError(
                    "shard: the ranks have different numbers of batches, and a sharded model needs all of them in a "
                    "backward pass. Put the loop under `torch.no_grad()`."
                )
            if not wishes or take_turn(wishes, self._channel.me):
                return
