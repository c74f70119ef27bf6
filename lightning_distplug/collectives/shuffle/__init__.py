"""Shuffle a batch across ranks. Each sample travels once, straight to the rank that gets it."""

from lightning_distplug.collectives.shuffle.api import shuffle, unshuffle

__all__ = ["shuffle", "unshuffle"]
