"""Lightning 1.2's `device_parser`, for code that still passes `gpus=` and `tpu_cores=` around."""

from collections.abc import MutableSequence, Sequence

from lightning_distplug.devices.errors import DeviceError, about, quote
from lightning_distplug.devices.hardware import ACCELERATORS, check_available, device_count
from lightning_distplug.devices.indices import check_limit, parse_run, split_entries


def parse_gpu_ids(gpus: int | str | Sequence[int] | None) -> list[int] | None:
    """Return the indices of the GPUs that Lightning 1.2's `gpus=` meant, or `None` for no GPU.

    Args:
        gpus: `None` or `0` for none, `-1` or `"-1"` for all, an int N for the first N, or a list of indices.
            A string is a list of indices, so `"3"` is `[3]`, unlike in `parse_devices`.

    Raises:
        MisconfigurationException: For any other value, and for GPUs that this machine lacks.
    """
    with about("gpus", gpus):
        wanted = _read(gpus, counts=("-1",))
        if wanted is None or wanted == 0:
            return None
        if isinstance(wanted, list):
            if not wanted or min(wanted) < 0 or len(set(wanted)) < len(wanted):
                raise DeviceError("a list needs one index or more, from 0 up, each once. For no GPU, pass None.")
        elif wanted < -1:
            raise DeviceError("a count cannot be negative. For all GPUs, pass -1.")
        else:
            check_limit(wanted)
        check_available("cuda", wanted)
    return wanted if isinstance(wanted, list) else list(range(device_count("cuda") if wanted == -1 else wanted))


def parse_tpu_cores(tpu_cores: int | str | Sequence[int] | None) -> int | list[int] | None:
    """Return what Lightning 1.2's `tpu_cores=` meant: a count, a list of one core, or `None` for no TPU.

    Args:
        tpu_cores: `1`, `8`, `"1"`, `"8"`, `None`, or one index from 1 to 8, as in `[5]` or `"5,"`.

    Raises:
        MisconfigurationException: For any other value, and if this machine has no TPU.
    """
    with about("tpu_cores", tpu_cores):
        wanted = _read(tpu_cores, counts=("1", "8"))
        if wanted is None:
            return None
        if wanted not in (1, 8, *([core] for core in range(1, 9))):
            raise DeviceError("it can only be 1, 8, or a list of one index from 1 to 8, as in [5].")
        if not ACCELERATORS["tpu"].is_available():
            raise DeviceError("this machine has no TPU. Pass None to run without one.")
    return wanted


def determine_root_gpu_device(gpus: list[int] | None) -> int | None:
    """Return the first of the GPUs that `parse_gpu_ids` gave, or `None` for `None`.

    >>> determine_root_gpu_device([2, 0])
    2
    """
    if gpus is None:
        return None
    if not isinstance(gpus, list):
        raise TypeError(f"gpus={quote(gpus)}: it must be a list. Pass what parse_gpu_ids returns.")
    if not gpus:
        raise DeviceError("gpus=[]: the list is empty. For no GPU, pass None.")
    return gpus[0]


def _read(value: object, counts: tuple[str, ...]) -> int | list[int] | None:
    """Return a count or a list of indices. A string is a list unless it is one of `counts`."""
    if value is None or type(value) is int:
        return value
    if isinstance(value, str):
        if value.strip() in counts:
            return int(value)
        runs = [parse_run(entry) for entry in split_entries(value)[0]]
        check_limit(sum(map(len, runs)))
        return [index for run in runs for index in run]
    if isinstance(value, MutableSequence | tuple) and all(type(item) is int for item in value):
        return list(value)
    raise DeviceError("it must be an int, a string of indices, a list of ints or None.")
