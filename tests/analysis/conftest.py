from pathlib import Path

import pytest
from click.testing import CliRunner

from fedmq.cli import main
from tests.analysis.stage import Board, Stage, boards
from tests.real.conftest import rig  # noqa: F401

SAMPLE = Path(__file__).with_name("format_1.jsonl")


@pytest.fixture
def stage(tmp_path):
    return Stage(tmp_path)


@pytest.fixture(scope="session")
def slow_trainer(tmp_path_factory):
    """A finished run in which pi-1 trains for 6 s and the others for 1 s."""
    stage = Stage(tmp_path_factory.mktemp("slow"))
    stage.perform(boards(Board({"train": 5})))
    return stage


@pytest.fixture
def fedmq(tmp_path, monkeypatch):
    """Runs a command in this process, leaving the loggers as other tests expect them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedmq.cli.set_up_logging", lambda: None)

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke
