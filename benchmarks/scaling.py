"""The bytes that each rank sends and holds at large rank counts. Calculated, not measured."""

from benchmarks.measure import table
from lightning_distplug.collectives.transport.slots import slot_bytes

RANK_COUNTS = (8, 64, 1024)


def size(count: float) -> str:
    units = (1e9, "GB"), (1e6, "MB"), (1e3, "kB")
    unit, name = next(((unit, name) for unit, name in units if count >= unit), (1, "B"))
    return f"{count / unit:.3g} {name}"


def costs(ranks: int) -> dict[tuple[str, str], tuple[float, float]]:
    """Return what the busiest rank sends and holds."""
    header, others = slot_bytes(ranks) * ranks, ranks - 1
    images, even, long, short = 32 * 3 * 224 * 224 * 4, 16384 * 256 * 4, 32768 * 256 * 4, 2048 * 256 * 4
    uneven = long + others * short
    return {
        ("shuffle 32x3x224x224", "ours"): (header + images * others / ranks, 2 * (header + images)),
        ("shuffle 32x3x224x224", "MoCo"): (images * others, images * (2 * ranks + 1)),
        ("gather 16384x256", "ours"): (header + even * others, 2 * header + even * ranks),
        ("gather 16384x256", "MONAI"): (even * others, 2 * even * ranks),
        ("gather 32768x256 and 2048x256", "ours"): (header + long * others, 2 * header + uneven),
        ("gather 32768x256 and 2048x256", "MONAI"): (long * others, long * (ranks + 1) + uneven),
        ("the header of each of these", "ours"): (header, 2 * header),
    }


def run(devices: str = "cpu", quick: bool = False) -> str:
    by_count = [costs(ranks) for ranks in RANK_COUNTS]
    rows = [[*key, *(" / ".join(map(size, each[key])) for each in by_count)] for key in by_count[0]]
    return "\n\n".join(
        [
            "Calculated, not measured: what the busiest rank sends / holds. The shuffle is counted as on a GPU, where "
            "it sorts rows into one extra buffer before and after the all-to-all. Headers are in host memory.",
            table(["work, per rank", "method", *(f"{ranks} ranks" for ranks in RANK_COUNTS)], rows),
            "A gather cannot hold less than its result. In the uneven one, only our rank 0 sends that much, and the "
            "others a sixteenth of it; with padding, every rank does.",
        ]
    )
