"""Collectives for uneven data. They need torch alone, so they also serve Fabric and plain torch."""
