import pytest

from tests.learning import dataset_files
from tests.real.conftest import rig

__all__ = ["rig"]


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    dataset_files.forbid_real_downloads(monkeypatch)
