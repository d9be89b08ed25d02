import pytest

from tests.real.conftest import rig  # noqa: F401
from tests.virtual.world import World


@pytest.fixture
def world(tmp_path, caplog):
    caplog.set_level("INFO")
    return World(tmp_path)
