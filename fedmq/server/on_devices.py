"""What devices do with a finished model: score it, set it against their own, and keep it."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field

from fedmq.algorithms import Algorithm
from fedmq.learning import payloads
from fedmq.learning.payloads import Payload, Weights
from fedmq.protocol.messages import BlobRef
from fedmq.server.errands import Errands, Reports
from fedmq.server.observer import Comparison, Round

log = logging.getLogger(__name__)

T = TypeVar("T")
Scores = Annotated[dict[Annotated[str, Field(max_length=100)], float], Field(max_length=100)]


class _Evaluated(BaseModel):
    scores: Scores


class _Compared(BaseModel):
    shared: Scores
    local: Scores


class _Delivered(BaseModel):
    path: str = Field(max_length=4096)


@dataclass
class OnDevices:
    algorithm: Algorithm
    errands: Errands

    async def evaluate(self, record: Round, state: Payload) -> Round:
        """`record` with the devices' scores, each weighted by its held-out samples."""
        reports = await self._send("evaluate", record.round, self._clients(), state, _Evaluated)
        values: dict[str, list[tuple[float, int]]] = defaultdict(list)
        for name, report in reports.given.items():
            for measure, value in report.scores.items() if reports.samples[name] else ():
                values[measure].append((value, reports.samples[name]))
        means = {
            measure: fmean([value for value, _ in pairs], [samples for _, samples in pairs])
            for measure, pairs in values.items()
        }
        return record.scored(means).model_copy(
            update={
                "evaluated": sum(reports.samples.values()),
                "bytes_down": record.bytes_down + reports.bytes_down,
                "bytes_up": record.bytes_up + reports.bytes_up,
            }
        )

    async def compare(self, number: int, state: Payload, start: Weights) -> dict[str, Comparison]:
        log.info("Each device now trains on its own data alone, for comparison.")
        pieces = payloads.encode({"weights": start, "rounds": number})
        put = partial(self.errands.spool.put_offer, pieces, shared=True)
        extra = {"start": await self.errands.executor.run(put)}
        reports = await self._send("compare", number, self._clients(), state, _Compared, extra)
        return {
            name: Comparison(held_out=reports.samples[name], shared=both.shared, local=both.local)
            for name, both in reports.given.items()
        }

    async def deliver(self, number: int, state: Payload) -> dict[str, str]:
        """Returns where each device has put the model."""
        devices = self._clients() or dict.fromkeys(self.errands.dispatcher.present, 0)
        reports = await self._send("deliver", number, devices, state, _Delivered)
        if reports.failed:
            log.warning("Once they can take it, --resume delivers the model again.")
        return {name: report.path for name, report in reports.given.items()}

    def _clients(self) -> dict[str, int]:
        return {name: client for client, name in self.errands.clients.homes.items()}

    async def _send(
        self,
        kind: str,
        number: int,
        devices: Mapping[str, int],
        state: Payload,
        shape: type[T],
        extra: Mapping[str, BlobRef] | None = None,
    ) -> Reports[T]:
        offer = partial(self.algorithm.offer, state)
        reports = await self.errands.send(kind, number, devices, shape, offer, extra)
        for setback in reports.failed.values():
            if kind != "evaluate" or setback.cause != "absent":  # The round has said who is away.
                task = "take the model" if kind == "deliver" else kind
                text = f"{setback.device} could not {task}: {setback.summary.rstrip('.')}."
                log.warning("%s", f"{text}\n{setback.detail}".strip())
        return reports
