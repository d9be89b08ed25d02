import pytest

from tests.real.conftest import rig
from tests.real.rig import Rig
from tests.security.parts import OwnBroker

__all__ = ["rig"]


@pytest.fixture(scope="session")
def own(tmp_path_factory):
    """A running broker with the devices a and b. A test that changes a device adds its own."""
    rig = Rig(tmp_path_factory.mktemp("own"))
    try:
        yield OwnBroker(rig, "a", "b").start()
    finally:
        rig.close()
