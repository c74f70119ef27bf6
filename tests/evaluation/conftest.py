import warnings

import pytest


@pytest.fixture(autouse=True)
def quiet_on_tiny_data():
    warnings.filterwarnings("ignore", "No (positive|negative) samples")
