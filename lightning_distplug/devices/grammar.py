"""The grammar of device strings. It asks no hardware."""

import difflib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from lightning_distplug.devices.errors import DeviceError, about, quote
from lightning_distplug.devices.hardware import Devices
from lightning_distplug.devices.hosts import find_this_host
from lightning_distplug.devices.indices import check_limit, parse_number, parse_run, split_entries
from lightning_distplug.devices.spec import DeviceSpec

if TYPE_CHECKING:
    DevicesInput = str | int | torch.device | Sequence[str | int | torch.device]
else:
    # What jsonargparse sees. It tries the types in order, and as an int it reads even a quoted "1:2" as 62. With a
    # class among them, it would also load `devices: 2` from a file that happens to be named 2.
    DevicesInput = str | int | Sequence[str | int]

KINDS = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda", "mps": "mps", "tpu": "tpu", "xla": "tpu"}
_EXAMPLES = "Write it like 'cuda:0,2', 'cuda:0-3', '4xcpu', '2' or 'auto'."


@dataclass(frozen=True)
class _Entry:
    """What stands between two commas."""

    owner: str | None  # "rank:1" or a host's name
    kind: str | None
    devices: range | int  # indices, or a count with -1 for all

    @property
    def size(self) -> int:
        return len(self.devices) if isinstance(self.devices, range) else abs(self.devices)


def parse_devices(spec: DevicesInput, accelerator: str = "auto") -> DeviceSpec:
    """Read a device string, or anything that Lightning takes for `devices=`. It asks no hardware.

    >>> parse_devices("gpu:1-3")
    DeviceSpec(accelerator='cuda', devices=[1, 2, 3], hosts=())
    >>> parse_devices("4 x CPU").trainer_args()
    {'accelerator': 'cpu', 'devices': 4}

    Args:
        spec: Such as `"cuda:0,2"`, `"4xcpu"`, `3`, `[0, 1]`, `"rank:1/cuda:0,rank:0/cuda:2"` or
            `"node-a/cuda:0-3,node-b/cuda:4-7"`. Case and spaces do not matter.
        accelerator: The kind of device, for a `spec` that names none. One that names another kind is refused.

    Raises:
        ValueError: With the cause and the fix. It is also Lightning's `MisconfigurationException`.
    """
    with about("accelerator", accelerator):
        wanted = str(accelerator).strip().lower()
        if wanted != "auto":
            _read_kind(wanted)
    with about("devices", spec):
        texts, listed = split_entries(spec)
        if texts == ["auto"]:
            return DeviceSpec(KINDS.get(wanted, "auto"), "auto", typed=spec)
        entries = _read_entries(texts, listed)
        check_limit(sum(entry.size for entry in entries))
        kind = _one_kind(entries, wanted)
        owners = _by_owner(entries)
        if not owners:
            return DeviceSpec(kind, _join(entries, kind), typed=spec)
        if any(owner.startswith("rank:") for owner in owners):
            return DeviceSpec(kind, _join(_in_rank_order(owners), kind), typed=spec)
        hosts = {host: _join(own, kind) for host, own in owners.items()}
        _check_same_size(hosts)
        return DeviceSpec(kind, hosts[find_this_host(list(hosts))], tuple(hosts), typed=spec)


def _read_entries(texts: list[str], listed: bool) -> list[_Entry]:
    if not texts:
        raise DeviceError(f"it names no device. {_EXAMPLES}")
    entries = []
    owner = None  # holds until the next one, as in "node-a/cuda:0,2"
    for text in texts:
        name, slash, device = text.rpartition("/")
        if slash:
            owner = _read_owner(name)
        entries.append(_Entry(owner, *_read_device(device, number_is_count=not listed and not slash)))
    return entries


def _read_owner(name: str) -> str:
    if rank := re.fullmatch(r"rank:(\d+)", name):
        return f"rank:{parse_number(rank[1])}"
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise DeviceError(f"{quote(name)} is no rank or host's name. Write 'rank:0/cuda:1' or 'node-a/cuda:0-3'.")
    return name


def _read_device(text: str, number_is_count: bool) -> tuple[str | None, range | int]:
    if number_is_count and text == "-1":
        return None, -1
    if number_is_count and (count := re.fullmatch(r"\+?(\d+)", text)):
        return None, _read_count(count[1], "Write '0,' or 'cuda:0' for the device with index 0, or 'cpu' for no GPU.")
    if counted := re.fullmatch(r"(\d+)[x*]([a-z]+)", text):
        return _read_kind(counted[2]), _read_count(counted[1], f"Ask for one or more, as in '1x{counted[2]}'.")
    if named := re.fullmatch(r"([a-z]+)(?::(.*))?", text):
        if named[1] == "rank":
            raise DeviceError(f"{quote(text)} names no device. Write it like 'rank:0/cuda:1'.")
        kind = _read_kind(named[1])
        if named[2] is None:
            return kind, 1 if kind in ("cpu", "mps") else -1
        if kind == "cpu" and named[2] == "0":  # torch's own name for the CPU
            return kind, 1
        if named[2] in ("", "-1", "all"):
            raise DeviceError(f"no index follows '{named[1]}:'. Write '{named[1]}' alone, or add an index.")
        return kind, parse_run(named[2])
    if not re.search("[a-z]", text) and text:
        return None, parse_run(text)
    raise DeviceError(f"cannot read {quote(text)}. {_suggest_form(text)}")


def _read_count(digits: str, fix_for_zero: str) -> int:
    count = parse_number(digits)
    if count == 0:
        raise DeviceError(f"that is a count of zero devices. {fix_for_zero}")
    return count


def _read_kind(word: str) -> str:
    if word in KINDS:
        return KINDS[word]
    if word == "auto":
        raise DeviceError("'auto' stands alone. Leave it out, or write nothing else.")
    near = ["cuda"] if word == "all" else difflib.get_close_matches(word[:20], [*KINDS, "auto"], n=1)
    guess = f" Did you mean {near[0]!r}?" if near else ""
    raise DeviceError(f"{quote(word)} is not a kind of device.{guess} The kinds are cpu, cuda (or gpu), mps and tpu.")


def _suggest_form(text: str) -> str:
    kind = f"(?P<kind>{'|'.join(KINDS)})"
    slips = {
        rf"(?P<n>\d+){kind}s?": "{n}x{kind}",
        rf"{kind}[x*](?P<n>\d+)": "{n}x{kind}",
        r"cpu[-_=.]?(?P<n>\d+)": "{n}xcpu",
        rf"{kind}[-_=.]?(?P<n>\d[\d-]*)": "{kind}:{n}",
    }
    for slip, form in slips.items():
        if match := re.fullmatch(slip, text):
            return f"Did you mean {quote(form.format(**match.groupdict()))}?"
    return _EXAMPLES


def _one_kind(entries: list[_Entry], wanted: str) -> str:
    kinds = list(dict.fromkeys(entry.kind for entry in entries if entry.kind))
    if len(kinds) > 1:
        raise DeviceError(f"it mixes {' and '.join(kinds)}. All ranks run on one kind of device: keep one.")
    if not kinds:
        return KINDS.get(wanted, "auto")
    # Lightning's accelerator="gpu" covers Apple's GPU too.
    if wanted != "auto" and kinds[0] != KINDS[wanted] and (wanted, kinds[0]) != ("gpu", "mps"):
        raise DeviceError(f"it names {kinds[0]}, which contradicts accelerator={wanted!r}. Leave `accelerator` out.")
    return kinds[0]


def _by_owner(entries: list[_Entry]) -> dict[str, list[_Entry]]:
    owners: dict[str, list[_Entry]] = {}
    for entry in entries:
        if entry.owner is not None:
            owners.setdefault(entry.owner, []).append(entry)
    if owners and entries[0].owner is None:
        raise DeviceError("the first entry names no rank or host, but a later one does. Name one for each.")
    if len({owner.startswith("rank:") for owner in owners}) > 1:
        raise DeviceError("it mixes ranks and hosts. Name only hosts: each one's devices are in rank order.")
    return owners


def _in_rank_order(ranks: dict[str, list[_Entry]]) -> list[_Entry]:
    for rank, own in ranks.items():
        if len(own) > 1 or own[0].size > 1 or own[0].devices == -1:
            raise DeviceError(f"{rank} is given more than one device. Name it once, as in '{rank}/cuda:0'.")
    expected = [f"rank:{rank}" for rank in range(len(ranks))]
    if missing := [rank for rank in expected if rank not in ranks]:
        raise DeviceError(f"{missing[0]} has no device. Number the ranks from 0 with no gap.")
    return [ranks[rank][0] for rank in expected]


def _join(entries: list[_Entry], kind: str) -> Devices:
    """Return the devices of one machine."""
    size = sum(entry.size for entry in entries)
    runs = [entry.devices for entry in entries if isinstance(entry.devices, range)]
    indices = [index for run in runs for index in run]
    if kind == "cpu":
        if runs or entries[0].devices == -1:
            count = max(indices[0], 1) if size == len(indices) == 1 else max(size, 2)
            raise DeviceError(f"the CPU takes a number of processes, not indices or -1. Write '{count}xcpu'.")
        return size
    if kind == "mps" and size > 1:
        raise DeviceError(f"MPS is one device and cannot run several ranks. Write 'mps', or '{size}xcpu'.")
    if not runs and len(entries) == 1:
        assert isinstance(entries[0].devices, int)
        return entries[0].devices
    if len(runs) < len(entries):
        raise DeviceError("a count or a bare kind cannot be part of a list. List every index, as in 'cuda:0,2'.")
    if repeated := [index for index, times in Counter(indices).items() if times > 1]:
        raise DeviceError(f"index {repeated[0]} is repeated. A rank needs a device of its own: name each index once.")
    return indices


def _check_same_size(hosts: dict[str, Devices]) -> None:
    # Lightning computes ranks and the world size from one number of devices per node.
    sizes = {len(devices) if isinstance(devices, list) else devices: host for host, devices in hosts.items()}
    if len(sizes) > 1:
        found = " but ".join(f"{host} has {'all its own' if size == -1 else size}" for size, host in sizes.items())
        raise DeviceError(f"{found}. Lightning needs the same number of devices on every host: give each as many.")
