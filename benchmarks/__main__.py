"""Run the benchmarks, and write their page and plot."""

import argparse
import importlib
import json
import os
import platform
import re
import sys
import traceback
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.measure import Machine

SECTIONS = {
    "collectives": "Gather and shuffle",
    "scaling": "Bytes at scale",
    "device_path": "The device path",
    "evaluation": "Exact evaluation",
    "training": "Training",
    "micro_batches": "Micro-batches and lengths",
    "restarts": "Restarts",
    "slow_ranks": "Slow ranks",
    "sharded": "Sharded models",
    "writing": "Writing outputs",
    "stalls": "The stall report",
    "optimizations": "Optimisations",
    "rank_logging": "Logging",
}
ANYWHERE = ("scaling", "device_path", "rank_logging")  # these say nothing new on a GPU
FAILURES = "failed-benchmarks.json"
INTRODUCTION = """# Benchmarks

`make bench` writes this page, on Linux with about 8 GB of memory. `python -m benchmarks` takes `--only` for some
sections, and `--devices cuda:0-3` for NCCL. A line of hardware holds until the next one.

Contenders take turns within one run, and a time is the slowest rank's median. Each rank has one thread, and all share
one machine, so no figure is from a real network. With more ranks than cores, small payloads vary most between runs.
"""


def setting(devices: str) -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    machine = Machine(devices)
    gpu = {"cpu": ", gloo on loopback", "sim": ", a simulated device"}.get(machine.hardware.name)
    gpu = gpu or f", {torch.cuda.get_device_name(machine.hardware.cards[0])}"
    gpu += ", on which two ranks take turns, with NCCL over loopback" * machine.shares_a_card
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "torchmetrics", "monai"))
    cores = len(os.sched_getaffinity(0))
    return f"*{processor[0]}, {cores} cores{gpu}; Python {platform.python_version()}, {packages}.*"


def read_sections(page: Path) -> dict[str, str]:
    """Return each section's text, with its line of hardware at the top."""
    sections, hardware = {}, ""
    for title, text in re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", page.read_text() if page.exists() else ""):
        if text.strip().startswith("*"):
            hardware, _, text = text.strip().partition("\n")
        sections[title] = f"{hardware}\n\n{text.strip()}"
    return sections


def write_sections(page: Path, sections: dict[str, str]) -> None:
    parts, above = [INTRODUCTION], None
    for title in filter(sections.__contains__, SECTIONS.values()):
        hardware, _, text = sections[title].partition("\n\n")
        parts.append(f"## {title}\n\n{(text if hardware == above else sections[title]).strip()}\n")
        above = hardware
    page.write_text("\n".join(parts))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--devices", default="cpu", help='"cpu", GPUs such as "cuda:0-3", or "sim" to rehearse for those'
    )
    parser.add_argument("--only", nargs="+", choices=SECTIONS)
    parser.add_argument("--out", type=Path, default="docs", help="the folder of the page and the plot")
    parser.add_argument("--quick", action="store_true", help="check that they run; the figures mean little")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    page = args.out / "benchmarks.md"
    sections, failures = read_sections(page), {}
    on_cpu = Machine(args.devices).hardware.name == "cpu"
    (args.out / FAILURES).unlink(missing_ok=True)
    for name in args.only or [name for name in SECTIONS if on_cpu or name not in ANYWHERE]:
        options = {"plot": args.out / "speed.png"} if name == "collectives" else {}
        try:
            text = importlib.import_module(f"benchmarks.{name}").run(args.devices, args.quick, **options)
        except Exception:  # the others' figures are still worth having
            failures[name] = traceback.format_exc()
            print(failures[name], file=sys.stderr)
            (args.out / FAILURES).write_text(json.dumps(failures))
            continue
        print(text, end="\n\n", flush=True)
        sections[SECTIONS[name]] = f"{setting(args.devices)}\n\n{text}"
        write_sections(page, sections)
    if failures:
        sys.exit(f"These benchmarks failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
