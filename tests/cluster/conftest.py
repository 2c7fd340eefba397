import pytest

from tests.support.hub import stand_in_hub
from tests.support.nodes import Lab


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab


@pytest.fixture
def hub():
    with stand_in_hub() as hub:
        yield hub
