"""Which log records, warnings and prints a rank shows, and where the rest go."""
