"""The strategy: its options, its devices, and the order of its components."""
