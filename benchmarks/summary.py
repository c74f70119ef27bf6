"""Sum up `make test-gpu` on one screen: python -m benchmarks.summary build/gpu"""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks.__main__ import FAILURES, SECTIONS, read_sections

MOST_FAILURES = 10
HEADLINES = ("collectives", "training")


def versions() -> str:
    commit = subprocess.getoutput("git describe --always --dirty 2>/dev/null") or "unknown"
    if not torch.cuda.is_available():
        return f"Commit {commit}; torch {torch.__version__}; no GPU."
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    cards = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return f"Commit {commit}; torch {torch.__version__}, CUDA {torch.version.cuda}, NCCL {nccl}; {cards}."


def cause(text: str) -> str:
    """Return the last exception in a report, which for a rank's failure is that rank's own."""
    errors = re.findall(r"(?m)^(?:E\s+)?([\w.]*(?:Error|Exception|Fail\w*)\b.*)", text)
    return (errors or text.strip().splitlines() or ["no message"])[-1][:200]


def tests(report: Path) -> tuple[str, list[str]]:
    """Return a line of counts, and one for each failure."""
    if not report.exists():
        return "Tests: none ran.", ["pytest wrote no report"]
    cases = list(ElementTree.parse(report).iter("testcase"))
    skipped = sum(case.find("skipped") is not None for case in cases)
    failures = [
        f"{case.get('classname')}::{case.get('name')}: {cause(problem.get('message', ''))}"
        for case in cases
        for problem in [*case.iter("failure"), *case.iter("error")][:1]
    ]
    passed = len(cases) - skipped - len(failures)
    counts = f"Tests: {passed} passed, {len(failures)} failed, {skipped} skipped."
    return counts, failures or ([] if passed else ["no test passed"])


def summary(folder: Path) -> tuple[str, bool]:
    """Return the text, and whether everything passed."""
    counts, failures = tests(folder / "tests.xml")
    sections = read_sections(folder / "benchmarks.md")
    broken = json.loads((folder / FAILURES).read_text()) if (folder / FAILURES).exists() else {}
    failures = [*(f"benchmark {name}: {cause(text)}" for name, text in broken.items()), *failures]
    if not sections and not broken:
        failures.append("no benchmark ran")
    lines = [versions(), counts, f"Benchmarks: {len(sections)} ran, {len(broken)} failed."]
    lines += [f"- {each}" for each in failures[:MOST_FAILURES]]
    if len(failures) > MOST_FAILURES:
        lines.append(f"- and {len(failures) - MOST_FAILURES} more")
    shown = [title for name in HEADLINES if (title := SECTIONS[name]) in sections]
    if shown:
        lines += ["", sections[shown[0]].strip().splitlines()[0]]  # the hardware
    for title in shown:
        lines += ["", title, *(each.strip() for each in re.findall(r"(?m)(?:^\|.*\n?)+", sections[title])[:1])]
    return "\n".join(lines), not failures


if __name__ == "__main__":
    out = Path(sys.argv[1])
    text, has_passed = summary(out)
    out.mkdir(parents=True, exist_ok=True)
    (out / "summary.md").write_text(f"{text}\n")
    print(f"\n{text}\n\nPlease send us {out / 'summary.md'}, whether it passed or not.")
    sys.exit(not has_passed)
