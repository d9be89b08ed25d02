"""Jobs besides training, each for one named device: describe, try, evaluate, compare, deliver."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from fedmq.algorithms import Offer
from fedmq.executors import Executor
from fedmq.protocol.messages import BlobRef
from fedmq.server.clients import Clients
from fedmq.server.dispatcher import Dispatcher
from fedmq.server.jobs import Answer, Job, JobSpec, Setback
from fedmq.server.offers import payload_of, write_offers
from fedmq.server.spool import Spool

T = TypeVar("T")

_REPORT_BYTES = 16 * 1024 * 1024


@dataclass
class Reports(Generic[T]):
    """By device."""

    given: dict[str, T] = field(default_factory=dict)
    samples: dict[str, int] = field(default_factory=dict)
    failed: dict[str, Setback] = field(default_factory=dict)
    bytes_down: int = 0
    bytes_up: int = 0


@dataclass
class Errands:
    run: str
    clients: Clients
    dispatcher: Dispatcher
    spool: Spool
    executor: Executor
    max_samples: int

    async def send(
        self,
        kind: str,
        number: int,
        devices: Mapping[str, int],
        shape: type[T],
        offer: Callable[[int], Offer] | None = None,
        extra: Mapping[str, BlobRef] | None = None,
    ) -> Reports[T]:
        """Have each device act as its client in round `number`, and report something of `shape`.

        The caller tells of the failures.
        """
        terms: Mapping[int, Mapping[str, Any]] = {}
        if offer:
            terms = await self.executor.run(
                lambda: write_offers(
                    {client: offer(client) for client in devices.values()}, self.spool
                )
            )
        standing = {
            **self.clients.inputs,
            **(self.clients.frozen if offer else {}),
            **(extra or {}),
        }
        jobs = {
            name: Job(
                JobSpec(
                    run=self.run,
                    kind=kind,
                    client=client,
                    sequence=number,
                    round=number,
                    device=name,
                    inputs={**standing, **(terms[client]["inputs"] if offer else {})},
                    max_bytes=_REPORT_BYTES,
                    max_samples=self.max_samples,
                ),
                home=name,
            )
            for name, client in devices.items()
        }
        try:
            for job in jobs.values():
                self.dispatcher.add(job)
            await asyncio.gather(*(asyncio.shield(job.outcome) for job in jobs.values()))
        finally:
            self.dispatcher.cancel(jobs.values())
        return await self.executor.run(_read, jobs, TypeAdapter(shape))


def _read(jobs: Mapping[str, Job], shape: TypeAdapter[T]) -> Reports[T]:
    reports = Reports[T]()
    for name, job in jobs.items():
        reports.bytes_down += job.bytes_down
        reports.bytes_up += job.bytes_up
        if not isinstance(outcome := job.outcome.result(), Answer):
            reports.failed[name] = outcome
            continue
        try:
            reports.given[name] = shape.validate_python(payload_of(outcome.blob))
            reports.samples[name] = outcome.samples
        except ValidationError:
            reports.failed[name] = Setback(name, "rejected", "its report is malformed")
    return reports
