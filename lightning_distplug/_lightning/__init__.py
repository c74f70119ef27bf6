"""Every use of Lightning's private API. Each has a test in `tests/contracts`."""
