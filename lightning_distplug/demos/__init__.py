"""Demos that need no download."""
