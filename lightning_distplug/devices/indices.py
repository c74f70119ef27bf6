"""Lists of numbers as people type them, such as `0, 2-3`. Devices and ranks are both written this way."""

import numbers
import re
import unicodedata
from collections.abc import Sequence

import torch

from lightning_distplug.devices.errors import DeviceError, quote

LIMIT = 4096

# Word processors and web pages turn "-", "x" and quotes into look-alikes.
_PLAIN = str.maketrans("\u2013\u2014\u2212\u00d7", "---x", "\"'\u2018\u2019\u201c\u201d\u200b\ufeff")
_BRACKETED = re.compile(r"(?<![^:,])(?:\[([^\[\]]*)\]|\(([^()]*)\))(?![^,])")
_RUN = re.compile(r"\+?(\d+)(?:-(\d+))?")


def split_entries(value: object) -> tuple[list[str], bool]:
    """Return the entries of a string, number or list, in lower case without spaces, and whether it was a list.

    >>> split_entries(" CUDA: 0, 2 "), split_entries([0, "2-3"]), split_entries(3)
    ((['cuda:0', '2'], True), (['0', '2-3'], True), (['3'], False))
    """
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        check_limit(len(value[: LIMIT + 1]))
        text = "".join(f"{_as_text(item)}," for item in value)
    else:
        text = _as_text(value)
    check_limit(text.count(","))
    text = unicodedata.normalize("NFKC", text).translate(_PLAIN).lower()
    if re.search(r"\d\s+\d", text):
        raise DeviceError("only a space separates two numbers. Put a comma between them.")
    text = _BRACKETED.sub(lambda match: f"{match[1] or match[2] or ''},", "".join(text.split()))
    return [entry for entry in text.split(",") if entry], "," in text


def parse_run(text: str) -> range:
    """Read one number, or a range that includes its end, without building a list."""
    match = _RUN.fullmatch(text)
    if match is None:
        if re.fullmatch(r"-\d+", text):
            raise DeviceError(f"{quote(text)} is negative. Indices start at 0.")
        if ends := re.fullmatch(r"(\d+)(?::|\.\.+)(\d+)", text):
            raise DeviceError(f"{quote(text)} is not a range. Write '{ends[1]}-{ends[2]}', which includes both ends.")
        raise DeviceError(f"{quote(text)} is not a number or a range. Write numbers as in '0,2-3'.")
    first, last = parse_number(match[1]), parse_number(match[2] or match[1])
    if last < first:
        raise DeviceError(f"the range {first}-{last} runs backward. Write '{last}-{first}', or list them one by one.")
    return range(first, last + 1)


def parse_number(digits: str) -> int:
    if len(digits) > 12:
        raise DeviceError(f"{quote(digits)} is far beyond the limit of {LIMIT}. Check it for a typing slip.")
    return int(digits)


def check_limit(count: int) -> None:
    if count > LIMIT:
        raise DeviceError(f"that is more than the limit of {LIMIT}. Check it for a typing slip, or name fewer.")


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        raise DeviceError(f"{value} is a bool, as are yes, no, on and off in yaml. Write a number or a string.")
    if not isinstance(value, str | numbers.Integral | torch.device):
        raise DeviceError(
            f"{quote(value)} is {type(value).__name__}. Write a whole number, a string or a flat list of them; "
            "in yaml, put a string in quotes."
        )
    return str(value)
