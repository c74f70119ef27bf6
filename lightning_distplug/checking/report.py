"""What a check returns."""

import re
import textwrap
from dataclasses import dataclass, field
from typing import NamedTuple


class Row(NamedTuple):
    """`values` has an entry for each of the report's `columns`."""

    name: str
    values: list[str]
    result: str


@dataclass(repr=False)
class Report:
    """It prints as a table, with the findings and notes below.

    Attributes:
        title: What ran, and on how much data.
        columns: The runs.
        rows: The logged keys, the outputs, the gradients and the weights.
        findings: Each difference, hang or crash, with its likely fix.
        notes: What else a reader needs, such as what was not compared.
    """

    title: str = ""
    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        cells = [["", *self.columns, ""], *([row.name, *row.values, row.result] for row in self.rows)]
        cells = [[each if each.isprintable() else repr(each) for each in line] for line in cells]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells) if self.rows else ""
        count = len(self.findings)
        parts = [_wrapped("", self.title), table, "\n".join(_wrapped("Note: ", each) for each in self.notes)]
        parts += [_wrapped(f"{number}. ", each) for number, each in enumerate(self.findings, 1)]
        parts.append(f"FAILED, with {count} finding{'s' * (count > 1)}." if count else "Passed.")
        return "\n\n".join(filter(None, parts))


def _wrapped(label: str, text: str) -> str:
    """Later lines, of a traceback or a stall report, stay as they are."""
    first, *rest = text.split("\n")
    indent = " " * len(label)
    first = re.sub("`.*?`", lambda code: code[0].replace(" ", "\0"), first)  # code stays on one line
    head = textwrap.fill(label + first, 110, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return "\n".join([head.replace("\0", " "), *(indent + each for each in rest)])
