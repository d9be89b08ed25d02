"""How a run tells its owner about its progress. Notices and warnings go to `logging`."""

from pydantic import BaseModel

from fedmq.settings import Settings


class Round(BaseModel):
    """A finished round: one line of `rounds.jsonl`."""

    format: int = 1
    round: int
    seconds: float
    elapsed_s: float
    accuracy: float | None = None
    loss: float | None = None
    bytes_down: int
    bytes_up: int
    reported: int
    missing: dict[str, str]
    local_epochs: dict[str, list[dict[str, float | None]]] | None = None


class Observer:
    """Ignores everything; override what is of interest."""

    def downloading(self, file: str, done: int, total: int) -> None:
        """Called from another thread."""

    def waiting(self, present: int, needed: int) -> None:
        """Fewer devices are present than the run starts with."""

    def started(self, settings: Settings, devices: int, rounds_done: int) -> None: ...

    def jobs_ended(self, round: int, ended: int, offered: int) -> None: ...

    def round_finished(self, record: Round) -> None: ...
