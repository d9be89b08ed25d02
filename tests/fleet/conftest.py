import logging

import pytest

from tests.fleet.guests import Guests
from tests.real.conftest import rig

__all__ = ["rig"]


@pytest.fixture
def world(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "fedmq")
    # A command that ran in this process has given the logger a handler of its own.
    monkeypatch.setattr(logging.getLogger("fedmq"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("fedmq"), "propagate", True)
    return Guests(tmp_path)
