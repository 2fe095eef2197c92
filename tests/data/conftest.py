"""The fixture that reads fine-tuning rows."""

import pytest

from tests.data.reading import Reader


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)
