import pytest


def exhaustive(*values, **options):
    """Return a case for `parametrize` that only `make test-all` runs. CI should run another case of the same test."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)
