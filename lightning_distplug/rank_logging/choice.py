"""Reads the options of `RankLogging` that say which ranks and levels are shown."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_distplug.devices.errors import DeviceError, about, quote
from lightning_distplug.devices.indices import check_limit, parse_run, split_entries

_FORMS = "Write it like 0, [0, 2], '0,2-3', 'local:0' or 'all'."


@dataclass(frozen=True)
class RankChoice:
    """Some ranks, counted over the whole job or, if `local`, within each node. `numbers` is `None` for all."""

    numbers: frozenset[int] | None
    local: bool = False

    def includes(self, global_rank: int, local_rank: int) -> bool:
        return self.numbers is None or (local_rank if self.local else global_rank) in self.numbers

    def is_rank_zero_alone(self, world_size: int, ranks_per_node: int) -> bool:
        """Return whether a job has no other chosen rank. `ranks_per_node` is the first node's."""
        others = (self.includes(rank, rank % ranks_per_node) for rank in range(1, world_size))
        return self.includes(0, 0) and not any(others)

    def absent(self, world_size: int, ranks_per_node: int) -> list[int]:
        """Return the numbers that no rank of a job has."""
        return sorted(
            number for number in self.numbers or () if number >= (ranks_per_node if self.local else world_size)
        )


def parse_ranks(ranks: int | str | Sequence[int | str]) -> RankChoice:
    """Read `ranks=`.

    >>> parse_ranks("Local: 0, 2-3")
    RankChoice(numbers=frozenset({0, 2, 3}), local=True)
    """
    with about("RankLogging: ranks", ranks):
        entries, _ = split_entries(ranks)
        if entries == ["all"]:
            return RankChoice(None)
        if not entries:
            raise DeviceError(f"it names no rank. {_FORMS}")
        local = entries[0].startswith("local:")
        if not local and any(entry.startswith("local:") for entry in entries):
            raise DeviceError("it mixes global and local ranks. Start with 'local:' to count all within each node.")
        try:
            runs = [parse_run(entry.removeprefix("local:")) for entry in entries]
        except DeviceError as error:
            raise DeviceError(f"{error} For every rank write 'all', and for each node's first 'local:0'.") from None
        check_limit(sum(map(len, runs)))
        return RankChoice(frozenset(number for run in runs for number in run), local)


def parse_level(level: int | str) -> int:
    """Read `others_level=`.

    >>> parse_level(" warning"), parse_level("30")
    (30, 30)
    """
    name = str(level).strip().upper()
    number = int(name) if name.isdecimal() else logging.getLevelName(name)
    if not isinstance(number, int):
        raise ValueError(
            f"RankLogging: others_level={quote(level)} is not a logging level. "
            "Write DEBUG, INFO, WARNING, ERROR, CRITICAL or a number."
        )
    return number
