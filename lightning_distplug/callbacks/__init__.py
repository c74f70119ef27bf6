"""Callbacks: what happens at which Lightning hook."""
