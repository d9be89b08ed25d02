"""The fleet that an algorithm steps with: offers become jobs, and answers become replies."""

import asyncio
import math
import random
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

from pydantic import BaseModel

from fedmq.algorithms import Missing, Offer, Pace, Reply
from fedmq.concurrency import now
from fedmq.errors import FedmqError
from fedmq.executors import Executor
from fedmq.learning.batches import Batches
from fedmq.learning.hardware import Seeded
from fedmq.learning.payloads import Payload
from fedmq.learning.task import Task
from fedmq.learning.tiers import Tier
from fedmq.seeds import derive_seed
from fedmq.server.clients import Clients
from fedmq.server.dispatcher import Dispatcher
from fedmq.server.jobs import Answer, Job, JobSpec, Setback
from fedmq.server.observer import Observer
from fedmq.server.offers import outline_of, payload_of, write_offers
from fedmq.server.spool import Spool
from fedmq.settings import Settings

T = TypeVar("T")

_TURNS_OF_FAILURES = 3


class BelowQuorum(BaseException):
    """Too few replies to go on with. It passes through an algorithm's `except Exception`."""

    def __init__(self, replies: int, needed: int, setbacks: Sequence[Setback]) -> None:
        self.replies = replies
        self.needed = needed
        self.setbacks = setbacks


class FleetState(BaseModel):
    """What a checkpoint keeps of the fleet."""

    sequences: dict[int, int] = {}
    submitted: list[JobSpec] = []
    states: dict[int, str] = {}
    """The version of each client's private state."""
    earlier_states: dict[int, str] = {}


@dataclass
class Tally:
    """What has happened in a round so far."""

    began: float | None = None
    offered: int = 0
    ended: int = 0
    reported: int = 0
    bytes_down: int = 0
    bytes_up: int = 0
    missing: dict[str, str] = field(default_factory=dict)
    local_epochs: dict[str, list[dict[str, float | None]]] = field(default_factory=dict)


class ServerFleet:
    def __init__(
        self,
        settings: Settings,
        task: Task,
        run: str,
        clients: Clients,
        dispatcher: Dispatcher,
        spool: Spool,
        executor: Executor,
        observer: Observer,
    ) -> None:
        self.task = task
        self.public_samples: Payload | None = None
        self.round = 0
        self.tally = Tally()
        self._settings = settings
        self._run = run
        self._clients = clients
        self._dispatcher = dispatcher
        self._spool = spool
        self._executor = executor
        self._observer = observer
        self._sequences: Counter[int] = Counter()
        self._submitted: dict[str, Job] = {}
        self._finished: deque[Job] = deque()
        self._one_finished = asyncio.Event()
        self._failures_in_a_row = 0
        self._avoided: Collection[int] = ()
        self._draws = self._computations = 0
        self._turns: list[Job] = []

    @property
    def clients(self) -> int:
        return self._clients.count

    @cached_property
    def public(self) -> Batches:
        if self.public_samples is None:
            raise RuntimeError("only an algorithm that sets public_on has a public set")
        return self.task.batches(self.public_samples)

    def tier(self, client: int) -> Tier:
        return self._clients.tier(client, self.task)

    def pace(self, client: int) -> Pace | None:
        return self._dispatcher.pace(self._clients.home(client), self._clients.tiers.get(client))

    def begin(self, number: int, avoided: Collection[int] = ()) -> None:
        """Start a try at round `number`, sampling the `avoided` clients last."""
        began = self.tally.began if number == self.round else None
        self.round, self.tally = number, Tally(began)
        self._avoided, self._draws, self._computations = avoided, 0, 0
        self._turns = []

    def checkpoint(self) -> FleetState:
        states = self._clients.states
        earlier = states.checkpointed
        states.checkpoint()
        return FleetState(
            sequences=dict(self._sequences),
            submitted=[job.spec for job in self._submitted.values()],
            states=states.checkpointed,
            earlier_states=earlier,
        )

    async def restore(self, state: FleetState) -> None:
        self.abandon()
        self._sequences = Counter(state.sequences)
        self._clients.states.restore(state.states, state.earlier_states)
        self._follow(await self._start(state.submitted))

    def abandon(self) -> None:
        self._dispatcher.cancel(self._submitted.values())
        self._submitted.clear()
        self._finished.clear()

    def sample(self) -> list[int]:
        seed = derive_seed(self._settings.seed, "sample", self.round, self._draws)
        self._draws += 1
        # Only `random()` is promised to stay the same from one Python to the next.
        draw = random.Random(seed).random
        order = sorted(range(self.clients), key=lambda client: (client in self._avoided, draw()))
        return sorted(order[: self._settings.per_round])

    async def compute(self, function: Callable[..., T], /, *arguments: Any) -> T:
        self._computations += 1
        seed = derive_seed(self._settings.seed, "compute", self.round, self._computations)
        return await self._executor.run(Seeded(function, seed, self.task.processor), *arguments)

    async def gather(self, offers: Mapping[int, Offer]) -> list[Reply]:
        if not offers:
            raise ValueError("gather needs at least one offer")
        jobs = await self._offer(offers)
        await self._wait(jobs)
        replies = [reply for job in jobs if isinstance(reply := self._consume(job), Reply)]
        self._require_quorum(jobs)
        return replies

    async def take_turn(self, client: int, offer: Offer) -> Reply | Missing:
        jobs = await self._offer({client: offer})
        await self._wait(jobs)
        self._turns += jobs
        return self._consume(jobs[0])

    def end_step(self) -> None:
        if self._turns:
            self._require_quorum(self._turns)

    def _require_quorum(self, jobs: Sequence[Job]) -> None:
        setbacks = [o for job in jobs if isinstance(o := job.outcome.result(), Setback)]
        # Rounded first, as 0.1 * 30 is a little over 3.
        needed = max(1, math.ceil(round(self._settings.fleet.quorum * len(jobs), 6)))
        if (replies := len(jobs) - len(setbacks)) < needed:
            raise BelowQuorum(replies, needed, setbacks)

    async def submit(self, client: int, offer: Offer) -> None:
        if offer.serve:
            raise ValueError("an offer with a serve cannot outlast its step; give it to gather")
        self._follow(await self._offer({client: offer}))

    async def next(self) -> Reply | Missing:
        if not self._submitted:
            raise ValueError("next was called with no job submitted")
        self.tally.began = self.tally.began or now()
        while not self._finished:
            self._one_finished.clear()
            await self._one_finished.wait()
        job = self._finished.popleft()
        del self._submitted[job.spec.id]
        if isinstance(outcome := job.outcome.result(), Answer):
            self._failures_in_a_row = 0
        elif outcome.cause == "absent":
            await asyncio.sleep(1 / (1 + len(self._finished)))  # It may be offered again at once.
        else:
            self._failures_in_a_row += 1
            if self._failures_in_a_row >= _TURNS_OF_FAILURES * self.clients:
                raise FedmqError(f"Every device failed, last {outcome}.")
        return self._consume(job)

    async def stage(self) -> None:
        """Bring each client's shard to its device, and warm the workers."""
        specs = [self._spec("stage", client, 0, {"inputs": {}}) for client in range(self.clients)]
        await self._wait(await self._start(specs))

    async def _offer(self, offers: Mapping[int, Offer]) -> list[Job]:
        if unknown := [client for client in offers if client not in range(self.clients)]:
            raise ValueError(f"there is no client {unknown[0]!r}")
        specs = []
        for client, terms in (await self._executor.run(write_offers, offers, self._spool)).items():
            self._sequences[client] += 1
            specs.append(self._spec("train", client, self._sequences[client], terms))
        jobs = await self._start(specs, offers)
        self.tally.began = self.tally.began or now()
        self.tally.offered += len(jobs)
        self._observer.jobs_ended(self.round, self.tally.ended, self.tally.offered)
        return jobs

    def _spec(self, kind: str, client: int, sequence: int, terms: Mapping[str, Any]) -> JobSpec:
        inputs = {**self._clients.inputs, **self._clients.frozen, **terms["inputs"]}
        return JobSpec(
            run=self._run,
            kind=kind,
            client=client,
            sequence=sequence,
            round=self.round,
            keep=self._clients.states.needed(client),
            max_samples=self._clients.max_samples(client),
            **{**self._clients.terms(client), **terms, "inputs": inputs},
        )

    async def _start(
        self, specs: Sequence[JobSpec], offers: Mapping[int, Offer] | None = None
    ) -> list[Job]:
        """A job that was answered before a crash or a retry gets that answer again."""
        made = [(spec, offers[spec.client] if offers else Offer()) for spec in specs]
        stored = await self._executor.run(
            lambda: [self._spool.load_answer(s) if o.repeatable else None for s, o in made]
        )
        jobs = [Job(spec, self._clients.home(spec.client), offer.serve) for spec, offer in made]
        for job, answer in zip(jobs, stored, strict=True):
            job.outcome.add_done_callback(partial(self._count, job.spec))
            if answer:
                job.bytes_down, job.bytes_up = answer.bytes_down, answer.bytes_up
                job.outcome.set_result(answer)
            else:
                self._dispatcher.add(job)
        return jobs

    def _count(self, spec: JobSpec, outcome: asyncio.Future[Any]) -> None:
        if spec.kind == "train" and not outcome.cancelled():
            self.tally.ended += 1
            self._observer.jobs_ended(self.round, self.tally.ended, self.tally.offered)

    async def _wait(self, jobs: Sequence[Job]) -> None:
        try:
            await asyncio.wait([job.outcome for job in jobs])
        finally:
            self._dispatcher.cancel(jobs)

    def _follow(self, jobs: Sequence[Job]) -> None:
        def finished(job: Job, _: object) -> None:
            if self._submitted.get(job.spec.id) is job:
                self._finished.append(job)
                self._one_finished.set()

        for job in jobs:
            self._submitted[job.spec.id] = job
            job.outcome.add_done_callback(partial(finished, job))

    def _consume(self, job: Job) -> Reply | Missing:
        outcome, spec, tally = job.outcome.result(), job.spec, self.tally
        tally.bytes_down += job.bytes_down
        tally.bytes_up += job.bytes_up
        if isinstance(outcome, Setback):
            tally.missing[str(spec.client)] = str(outcome)
            return Missing(spec.client, str(outcome))
        tally.reported += 1
        if outcome.epochs:
            tally.local_epochs[str(spec.client)] = outcome.epochs
        if outcome.state:
            self._clients.states.advance(spec.client, outcome.state)
        counts = spec.round, outcome.samples, outcome.steps
        served = partial(payload_of, outcome.served) if outcome.served else dict
        load, outline = partial(payload_of, outcome.blob), partial(outline_of, outcome.blob)
        return Reply(spec.client, outcome.device, *counts, load, served, outline=outline)
