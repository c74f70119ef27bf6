"""Word the ranks' answers as a report that fits on one screen, the odd ranks first."""

import contextlib
import logging
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightning_distplug.collectives.group import name_ranks
from lightning_distplug.stalls.inquiry import Answer
from lightning_distplug.stalls.places import FETCHING, RUNNING, WAITING, Place

_MOST_GROUPS = 5
_MOST_RUNS = 4  # of consecutive ranks, in a list of ranks
_MOST_HOSTS = 2

_MISMATCH = (
    "The ranks wait in different collectives. The usual cause is a call that only some ranks make:\n"
    "self.log(sync_dist=True), save_checkpoint or a gather, often under `if rank == 0`."
)
_SAME_CALL = "All ranks wait in the same place. Check the network, and that all made the same calls before it."
_ABSENT = "Every rank must call fit, validate, test or predict, and make each collective in it."
_WORKER = "To see where a worker is stuck, set num_workers=0, or run `py-spy dump --pid` on its process."
_DEVICE = (
    "A GPU runs behind its host, so a line above may only be where the host waits for an earlier collective,\n"
    "such as one that some rank never made."
)


class _Group(NamedTuple):
    ranks: list[int]
    place: Place  # of the first


def job_report(seconds: float, answers: Mapping[int, Answer]) -> str:
    places = {rank: answer.place for rank, answer in answers.items() if answer.place is not None}
    missing = _missing({rank: answer for rank, answer in sorted(answers.items()) if answer.place is None})
    frozen = any(answer.host and not answer.left for answer in answers.values() if answer.place is None)
    holders = len(answers) - sum(place.kind == WAITING for place in places.values())
    all_wait = all(place.kind == WAITING for place in places.values()) and not frozen
    groups = _grouped(places, by_step=all_wait)
    when = groups[0].place.when
    # The last group is the largest of those that wait, and shows what the odd ones differ from.
    shown = groups if len(groups) <= _MOST_GROUPS else [*groups[: _MOST_GROUPS - 1], groups[-1]]
    rows = [_row(group, holders, group.place.when if all_wait and group.place.when != when else "") for group in shown]
    width = max(len(label) for label, _ in rows) + 2
    lines = [f"{label:{width}}{text}".rstrip(" ") if text else f"{label[:-1]}." for label, text in rows]
    odd = sum(group.place.kind != WAITING for group in shown)
    lines[odd:odd] = missing
    if rest := groups[len(shown) - 1 : -1]:
        lines.append(f"{sum(len(group.ranks) for group in rest)} more ranks are in {len(rest)} other places.")
    on_device = any(place.on_device and place.kind != FETCHING for place in places.values())
    notes = {
        _MISMATCH: all_wait and len(groups) > 1,
        _SAME_CALL: len(answers) > 1 and len(groups) == 1 and not holders,
        _ABSENT: all_wait and bool(missing),
        _WORKER: any(place.worker for place in places.values()),
        _DEVICE: on_device and len(answers) > 1,
    }
    return "\n".join([f"No progress for {seconds:.0f} s, in {when}.", *lines, *filter(notes.get, notes)])


def own_report(seconds: float, rank: int, place: Place, store_closing: bool) -> str:
    """For a rank that cannot ask the others. It is short, because each of them gives one."""
    label, text = _row(_Group([rank], place), holders=0, when="")
    reason = (
        "Rank 0 has left this run"
        if store_closing
        else "The store does not answer: its host, usually rank 0's, is frozen or gone"
    )
    return "\n".join(
        [
            f"No progress on rank {rank} for {seconds:.0f} s, in {place.when}.",
            f"{label}  {text}" if text else f"{label[:-1]}.",
            f"{reason}. Each rank reports for itself.",
        ]
    )


def show(text: str) -> None:
    """Write to stderr however logging is set up, and then to `RankLogging`'s file, whose disk may be what stalls."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr is full, closed or None
        sys.stderr.write(f"\n{text}\n")  # a progress bar leaves its line open
        sys.stderr.flush()
    # No configuration reaches an unregistered logger, and this handler takes nothing: only `RankLogging` sees it.
    logger = logging.Logger("lightning_distplug.stalls")
    logger.addHandler(logging.Handler(sys.maxsize))
    logger.handle(logging.LogRecord(logger.name, logging.WARNING, "", 0, text, None, None))


def _grouped(places: Mapping[int, Place], by_step: bool) -> list[_Group]:
    ranks = defaultdict(list)
    for rank, place in sorted(places.items()):
        ranks[place.kind, place.collective, place.lines, bool(place.worker), by_step and place.when].append(rank)
    groups = [_Group(each, places[each[0]]) for each in ranks.values()]
    return sorted(groups, key=lambda group: ((FETCHING, RUNNING, WAITING).index(group.place.kind), len(group.ranks)))


def _row(group: _Group, holders: int, when: str) -> tuple[str, str]:
    place, several = group.place, len(group.ranks) > 1
    be, have, wait = ("are", "have", "wait") if several else ("is", "has", "waits")
    if place.kind == WAITING:
        doing = f"{wait} in" if not holders else f"{wait} for {'it' if holders == 1 else 'them'} in"
    elif place.kind == FETCHING:
        doing = f"{be} fetching a batch"
    else:
        doing = f"{have} got as far as" if place.on_device else f"{be} in"
    worker = place.worker and f"{place.worker}{f' of rank {group.ranks[0]}' if several else ''} is stuck"
    text = ", ".join(filter(None, [place.collective, worker, place.lines]))
    return f"{_name(group.ranks)} {doing}:", f"{text} ({when})" if when else text


def _missing(answers: Mapping[int, Answer]) -> list[str]:
    lines = []
    if silent := [rank for rank, answer in answers.items() if answer.host and not answer.left]:
        hosts = defaultdict(list)
        for rank in silent:
            hosts[answers[rank].host].append(answers[rank].process)
        named = [
            f"host {host}, process {first}" + (f" and {len(others)} more" if others else "")
            for host, (first, *others) in list(hosts.items())[:_MOST_HOSTS]
        ]
        if len(hosts) > _MOST_HOSTS:
            named.append(f"{len(hosts)} hosts in all")
        be = "it is" if len(silent) == 1 else "they are"
        lines.append(f"{_name(silent)} did not answer ({'; '.join(named)}): {be} frozen, or gone.")
    left = [rank for rank, answer in answers.items() if answer.left]
    late = [rank for rank, answer in answers.items() if not answer.host]
    for ranks, what in (left, "already left"), (late, "not started"):
        if ranks:
            lines.append(f"{_name(ranks)} {'has' if len(ranks) == 1 else 'have'} {what} this run.")
    return lines


def _name(ranks: Sequence[int]) -> str:
    """
    >>> _name([3]), _name(range(0, 1024, 2))
    ('Rank 3', 'Ranks 0, 2, 4, 6, ... (512 in all)')
    """
    runs = name_ranks(ranks).capitalize().split(", ")
    return ", ".join(runs if len(runs) <= _MOST_RUNS else [*runs[:_MOST_RUNS], f"... ({len(ranks)} in all)"])
