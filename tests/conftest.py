import gc
import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _apart_from_the_user(tmp_path_factory):
    """No test reads or writes the user's cache or state, or reaches the user's broker."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update(XDG_CACHE_HOME=str(home / "cache"), XDG_STATE_HOME=str(home / "state"))
    os.environ.pop("FEDMQ_BROKER", None)
    torch.set_num_threads(1)
    gc.freeze()  # Or each full collection walks all of torch.
