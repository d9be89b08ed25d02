from tests.real.conftest import rig
from tests.virtual.conftest import _no_unhandled_errors, world

__all__ = ["_no_unhandled_errors", "rig", "world"]
