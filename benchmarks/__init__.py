"""Ratios to peers, measured in one run. `python -m benchmarks` writes docs/benchmarks.md."""
