"""Ranks that run different steps: where they wait for each other, and steps that count for nothing."""
