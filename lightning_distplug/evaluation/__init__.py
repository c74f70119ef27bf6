"""Exact evaluation: shard without padding, keep ranks in step, and merge their numbers."""
