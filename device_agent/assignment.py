"""One job on a device, from fetching its inputs to holding its answer."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from device_agent.allowances import allowance_of
from device_agent.store import Store, worth_saving
from fedmq.blobs import Blob
from fedmq.budgets import Allowance
from fedmq.concurrency import now
from fedmq.executors import Done, Executor, Work, Workers, WorkFailed
from fedmq.protocol.messages import (
    DETAIL_CHARACTERS,
    BlobRef,
    Call,
    Failure,
    JobReport,
    Phase,
    Progress,
    Reply,
    Return,
    Shard,
    Task,
)
from fedmq.transport.transfer import Receiver, WrongHash

log = logging.getLogger(__name__)


@dataclass
class Resources:
    """What a device's jobs have in common."""

    store: Store
    workers: Workers
    disk: Executor
    data_dir: Path | None = None
    allowed: list[str] = field(default_factory=list)
    """Task and algorithm files or modules. Of two with one name, the first counts."""
    no_copy: set[str] = field(default_factory=set)
    """Data sets of which, in this run, the device's own copy is absent or differs."""


class Assignment:
    def __init__(
        self, task: Task, resources: Resources, receiver: Receiver, changed: Callable[[], object]
    ) -> None:
        """`changed` is called when there is something new to report."""
        self.task = task
        self.answer: tuple[Reply, Blob] | None = None
        self.failure: WorkFailed | None = None
        self._resources = resources
        self._store = resources.store
        self._receiver = receiver
        self._changed = changed
        self._phase: Phase = "download"
        self._phase_began = self._ordered = self._stepped = now()
        self._budget = task.budget
        self._seconds: dict[str, float] = defaultdict(float)
        self._samples = 0
        self._notes: list[str] = []
        self._bytes_before = receiver.bytes_received
        self._calls = 0
        self._request: Blob | None = None
        self._returned: asyncio.Future[Return] | None = None

    @property
    def outgoing(self) -> Blob | None:
        """What the server may ask for chunks of."""
        return self.answer[1] if self.answer else self._request

    def continues_as(self, task: Task) -> bool:
        """Whether `task` asks for this very work, so that what is done of it counts."""
        same_turn = (task.server, task.turn) == (self.task.server, self.task.turn)
        return task.job == self.task.job and (same_turn or not (self.failure or task.calls))

    @property
    def worth_keeping(self) -> bool:
        """Whether training has begun, which a server that comes back would not want undone."""
        return self._phase == "train" and self.failure is None

    def report(self) -> JobReport:
        if self.answer:
            reply = self.answer[0]
            return reply.model_copy(update={**self._heading(), "bytes_down": reply.bytes_down})
        if self.failure:
            return Failure.model_validate(
                {
                    **self._heading(),
                    "cause": self.failure.cause,
                    "summary": _sendable(self.failure.summary)[:500],
                    "detail": _sendable(self.failure.detail)[-DETAIL_CHARACTERS:],
                }
            )
        if self._request:
            call = {"number": self._calls, "blob": self._request.ref(), "samples": self._samples}
            return Call.model_validate({**self._heading(), **call})
        fields = {**self._heading(), "phase": self._phase, "samples": self._samples}
        return Progress.model_validate(fields)

    def _heading(self) -> dict[str, object]:
        return {
            **self.task.model_dump(include={"server", "boot", "turn", "job", "round"}),
            "clock": now(),
            "bytes_down": self._receiver.bytes_received - self._bytes_before,
        }

    def adopt(self, reply: Reply, blob: Blob) -> None:
        """Take the answer that an earlier boot made."""
        self._phase = "train"
        self.answer = reply.model_copy(update={"blob": blob.ref()}), blob

    async def run(self) -> None:
        try:
            await self._run()
        except WorkFailed as failure:
            self.failure = failure
        except WrongHash:
            self.failure = WorkFailed("transfer", "a download did not match its hash")
        except OSError as error:
            self.failure = WorkFailed("error", f"its state folder cannot be written: {error}")
        if self.failure:
            log.warning("Job %s failed: %s", self.task.job, self.failure.summary)
        self._changed()

    async def _run(self) -> None:
        task = self.task
        if task.kind == "cut":  # Its answer is samples, which are for this device alone.
            raise WorkFailed("error", "a server cannot ask for a job of kind 'cut'")
        inputs = {name: await self._fetch(ref) for name, ref in task.inputs.items()}
        if task.shard:
            inputs["shard"] = await self._shard(task.shard, inputs)
        if task.state and (state := await self._state(task.state)):
            inputs["state"] = state
        self._enter("queue")
        done = await self._work(task.kind, inputs, self._training)
        self._enter("train")
        # What the worker did not account for was its own start and the hand-over.
        self._seconds["start"] = max(
            0.0, self._seconds.pop("train", 0) - sum(done.seconds.values())
        )
        for phase, seconds in done.seconds.items():
            self._seconds[phase] += seconds
        if self._calls:
            self._seconds["call"] = max(0.0, self._seconds["call"] - self._seconds["serve"])
        if done.state:
            await self._resources.disk.run(self._save_state, done.state)
            self._seconds["save"] = now() - self._phase_began
            self._phase_began = now()
        reply = Reply.model_validate(
            {
                **self._heading(),
                "blob": done.blob.ref(),
                "samples": done.samples,
                "steps": done.steps,
                "trained": done.trained,
                "work": done.work,
                "cut_short": done.cut_short,
                "wrap_up": round(now() - self._stepped, 6) if done.steps else 0.0,
                "calls": self._calls,
                "state": done.state and done.state.digest,
                "seconds": {phase: round(seconds, 6) for phase, seconds in self._seconds.items()},
                "notes": self._notes,
            }
        )
        if worth_saving(reply):
            await self._resources.disk.run(self._store.save_answer, task.run, reply, done.blob)
            saving = {"save": round(self._seconds["save"] + now() - self._phase_began, 6)}
            reply = reply.model_copy(update={"seconds": {**reply.seconds, **saving}})
        self.answer = reply, done.blob
        log.debug("Finished job %s.", task.job)

    async def _state(self, digest: str) -> Blob | None:
        task, find = self.task, self._store.states.find
        if (state := await self._resources.disk.run(find, task.run, task.client, digest)) is None:
            note = f"the private state of client {task.client} is lost, so it starts afresh"
            log.warning("This device reports that %s.", note)
            self._notes.append(note)
        return state

    def _save_state(self, state: Blob) -> None:
        task, states = self.task, self._store.states
        states.keep_only(task.run, task.client, [task.state, *task.keep])
        states.save(task.run, task.client, state)

    async def _call(self, request: Blob) -> Blob:
        self._calls += 1
        self._request, self._returned = request, asyncio.Future()
        self._changed()
        returned = await self._returned
        self._seconds["serve"] += returned.seconds
        answer = await self._receiver.fetch(returned.blob, self.task.chunk_bytes, None)
        self._request = None
        return answer

    def returned(self, message: Return) -> None:
        task, waiting = self.task, self._returned
        awaited = task.server, task.boot, task.turn, self._calls
        given = message.server, message.boot, message.turn, message.number
        if waiting and not waiting.done() and given == awaited:
            waiting.set_result(message)

    def _training(self, samples: int) -> None:
        if samples > self._samples:
            self._stepped = now()
        self._samples = samples
        if self._phase != "train":
            self._enter("train")
            self._changed()

    def _enter(self, phase: Phase) -> None:
        self._seconds[self._phase] += now() - self._phase_began
        self._phase, self._phase_began = phase, now()

    async def _work(
        self, kind: str, inputs: dict[str, Blob], progress: Callable[[int], None]
    ) -> Done:
        task, resources = self.task, self._resources
        folders = resources.data_dir, self._store.jobs
        work = Work(
            kind,
            task.client,
            task.seed,
            inputs,
            *folders,
            task.timeout,
            resources.allowed,
            task.tier,
            self._allowance(),
        )
        return await resources.workers.run(work, progress, self._call)

    def _allowance(self) -> Allowance:
        received = self._receiver.bytes_received - self._bytes_before
        # Less than a chunk shows the link's latency, not its rate.
        rate = self._seconds["download"] / max(received, self.task.chunk_bytes)
        return allowance_of(self._budget, self._ordered, rate)

    async def _find(self, ref: BlobRef) -> Blob | None:
        if (found := self._store.find(ref)) is None:
            return None
        blob, verified = found
        if not (verified or await self._resources.disk.run(blob.intact)):
            return None
        self._store.hold(blob)
        return blob

    async def _fetch(self, ref: BlobRef) -> Blob:
        if blob := await self._find(ref):
            return blob
        if ref.lasting:
            self._store.make_room(ref.size, digests_of(self.task))
        path, channel = self._store.path_for(ref), self.task.channels.get(ref.digest)
        blob = await self._receiver.fetch(ref, self.task.chunk_bytes, path, channel)
        self._store.hold(blob)
        return blob

    async def _shard(self, shard: Shard, inputs: dict[str, Blob]) -> Blob:
        """From the cache, else from this device's copy of the set, else from the server."""
        if blob := await self._find(shard.samples):
            return blob
        if shard.dataset not in self._resources.no_copy:
            rows = await self._fetch(shard.rows)
            self._enter("data")
            blob = await self._cut(shard, {**inputs, "rows": rows})
            self._enter("download")
            if blob:
                return blob
            self._resources.no_copy.add(shard.dataset)
        return await self._fetch(shard.samples)

    async def _cut(self, shard: Shard, inputs: dict[str, Blob]) -> Blob | None:
        try:
            done = await self._work("cut", inputs, lambda _: None)
        except WorkFailed as failure:
            if failure.cause != "error":
                raise
            problem = f"cannot be used ({_sendable(failure.summary)[:500]})"
        else:
            if done.blob.digest == shard.samples.digest:
                self._store.make_room(done.blob.size, digests_of(self.task))
                blob = await self._resources.disk.run(self._store.cache, done.blob)
                self._store.hold(blob)
                return blob
            if not done.samples:
                return None
            problem = "differs from the server's"
        note = f"its copy of {shard.dataset} {problem}, so it takes its shards from the server"
        log.warning("This device reports that %s.", note)
        self._notes.append(note)
        return None


def digests_of(task: Task) -> set[str]:
    shard = (task.shard.rows, task.shard.samples) if task.shard else ()
    return {ref.digest for ref in (*task.inputs.values(), *shard)}


def _sendable(text: str) -> str:
    """File names that are not UTF-8 reach Python as surrogates, which cannot be encoded."""
    return text.encode(errors="backslashreplace").decode()
