import logging

import pytest

from tests.virtual.world import ECHO, World


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """An undisturbed echo run, to compare others with."""
    world = World(tmp_path_factory.mktemp("clean"))
    world.play(world.train(ECHO))
    return world


@pytest.fixture(autouse=True)
def _no_unhandled_errors(caplog):
    caplog.set_level(logging.INFO)
    yield
    records = caplog.get_records("call")
    assert [record.getMessage() for record in records if record.name == "asyncio"] == []
