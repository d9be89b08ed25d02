"""What devices do with a finished model: score it, set it against their own, and keep it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field

from fedmq.algorithms import Algorithm, Offer, Tier
from fedmq.learning import payloads
from fedmq.learning.payloads import Payload, Weights
from fedmq.protocol.messages import TIER_NAMES, BlobRef
from fedmq.server.errands import Errands, Reports
from fedmq.server.jobs import Setback
from fedmq.server.observer import ClientScores, Comparison, Round

log = logging.getLogger(__name__)

T = TypeVar("T")
Scores = Annotated[dict[Annotated[str, Field(max_length=100)], float], Field(max_length=100)]


class _Evaluated(BaseModel):
    scores: Scores
    test: Scores = {}
    """Given where `scores` are those of a validation part."""


class _Compared(BaseModel):
    shared: Scores
    local: Scores


class _Delivered(BaseModel):
    path: str = Field(max_length=4096)


@dataclass
class OnDevices:
    algorithm: Algorithm
    errands: Errands
    tier: Callable[[int], Tier]

    async def evaluate(self, record: Round, state: Payload) -> Round:
        """`record` with the clients' scores, each weighted by its held-out samples."""
        offer = partial(self._offer, state)
        reports = await self.errands.ask_clients("evaluate", record.round, _Evaluated, offer)
        for client, setback in reports.failed.items():
            # The round has said who is away, and the dispatcher what failed on any device.
            if setback.cause != "absent" and self.errands.clients.home(client):
                _warn("evaluate", setback)
        tier_of = self.errands.clients.tiers
        by_tier = {
            name: _means(reports, [client for client, tier in tier_of.items() if tier == name])
            for name in TIER_NAMES
        }
        tiers = {name: means["accuracy"] for name, means in by_tier.items() if "accuracy" in means}
        clients = {
            str(client): ClientScores(
                tier=tier_of.get(client),
                validation=report.scores["accuracy"],
                test=report.test["accuracy"],
            )
            for client, report in reports.given.items()
            if "accuracy" in report.test and "accuracy" in report.scores
        }
        return record.scored(_means(reports, reports.given)).model_copy(
            update={
                "evaluated": sum(reports.samples.values()),
                "tiers": tiers or None,
                "clients": clients or None,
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
    ) -> Reports[str, T]:
        offer = partial(self._offer, state)
        reports = await self.errands.send(kind, number, devices, shape, offer, extra)
        for setback in reports.failed.values():
            _warn("take the model" if kind == "deliver" else kind, setback)
        return reports

    def _offer(self, state: Payload, client: int) -> Offer:
        return self.algorithm.offer(state, client, self.tier(client))


def _means(reports: Reports[int, _Evaluated], clients: Iterable[int]) -> dict[str, float]:
    values: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for client in clients:
        if samples := reports.samples.get(client):
            for measure, value in reports.given[client].scores.items():
                values[measure].append((value, samples))
    return {
        measure: fmean([value for value, _ in pairs], [samples for _, samples in pairs])
        for measure, pairs in values.items()
    }


def _warn(errand: str, setback: Setback) -> None:
    text = f"{setback.device} could not {errand}: {setback.summary.rstrip('.')}."
    log.warning("%s", f"{text}\n{setback.detail}".strip())
