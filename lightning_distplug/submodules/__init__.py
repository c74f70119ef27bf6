"""Choosing a model's submodules, and running one again in the backward pass."""
