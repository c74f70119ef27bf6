"""Gather nested data of uneven sizes."""

from lightning_distplug.collectives.gather.api import gather, gather_over

__all__ = ["gather", "gather_over"]
