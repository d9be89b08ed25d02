"""One run, from checking its input to writing its summary."""

import asyncio
import errno
import logging
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from fedmq.algorithms import Algorithm
from fedmq.algorithms.registry import build_algorithm
from fedmq.concurrency import race, wait_for
from fedmq.errors import FedmqError, InputError
from fedmq.executors import Executor
from fedmq.learning.hardware import choose_processor, seed_everything
from fedmq.learning.task import Task
from fedmq.protocol.messages import Result
from fedmq.seeds import derive_seed
from fedmq.server.checkpoints import Checkpoint, Progress
from fedmq.server.clients import Clients, Corpus
from fedmq.server.evaluation import Evaluator, TestSet
from fedmq.server.fleet import ServerFleet
from fedmq.server.hub import Hub
from fedmq.server.observer import Observer, Round
from fedmq.server.rounds import Rounds
from fedmq.server.run_folder import RunFolder, Status, Summary
from fedmq.settings import AlgorithmChoice, Settings
from fedmq.transport.bus import Bus
from fedmq.transport.message_log import MessageLog

log = logging.getLogger(__name__)


class DiskFull(FedmqError):
    """The run has stopped, and can be resumed once there is room."""


@dataclass(frozen=True)
class Executors:
    rounds: Executor
    evaluation: Executor
    """Apart, so that scoring one round does not hold up the next."""


def settle(settings: Settings) -> tuple[Settings, Algorithm]:
    """The algorithm, and `settings` with its defaults and demands filled in."""
    algorithm = build_algorithm(settings.algorithm)
    choice = AlgorithmChoice(name=settings.algorithm.name, **algorithm.model_dump(mode="json"))
    filled = {"algorithm": choice, "per_round": settings.per_round or settings.clients}
    if settings.target_accuracy and not algorithm.needs_data:
        raise InputError(f"--target-accuracy cannot stop {choice.name}, which has no accuracy.")
    return settings.model_copy(update={**filled, **algorithm.fixed_settings}), algorithm


class Run:
    """Call `prepare`, which finds bad input before anything is written, and then `serve`."""

    evaluates = True

    def __init__(
        self, settings: Settings, folder: RunFolder, executors: Executors, observer: Observer
    ) -> None:
        self.settings, self._algorithm = settle(settings)
        self.summary: Summary | None = None
        self.resumable = False
        self._folder = folder
        self._executors = executors
        self._compute = executors.rounds.run
        self._observer = observer
        self._task = Task(self.settings.method, choose_processor(settings.machine.processor))
        self._corpus: Corpus | None = None
        self._records: list[Round] = []
        self._resumed: Progress | None = None
        self._evaluator: Evaluator | None = None

    async def prepare(self) -> None:
        abandoned = threading.Event()

        def downloading(file: str, done: int, total: int) -> None:
            if abandoned.is_set():
                raise asyncio.CancelledError  # The only way to end a download in another thread.
            self._observer.downloading(file, done, total)

        try:
            await self._compute(self._read, downloading)
        finally:
            abandoned.set()

    def _read(self, downloading: Callable[[str, int, int], None]) -> None:
        if self._algorithm.needs_data:
            self._corpus = Corpus(self.settings, downloading)
        if self.settings.resume:
            self._records = self._folder.read_rounds()
            self._resumed = self._folder.checkpoints.newest_usable(len(self._records))

    async def serve(self, bus: Bus) -> Summary:
        run = self._resumed.run if self._resumed else secrets.token_hex(6)
        hub = Hub(bus, self.settings, run, self._folder.spool, self._executors.rounds)
        messages = MessageLog(self._folder.message_log)

        async def work() -> None:
            hub.endpoint.tap = messages
            rounds = await self._compute(self._set_up, run, hub)
            await race(self._train(rounds), rounds.evaluator.run(), messages.keep_writing())

        try:
            await hub.run(work)
            return await self._conclude("finished", messages)
        except BaseException as error:
            full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            problem = error
            if full:
                problem = DiskFull(f"The disk that holds {self._folder.path} is full; make room.")
            stopped = full or isinstance(error, asyncio.CancelledError)
            if self.resumable:
                with suppress(OSError, FedmqError):
                    await self._conclude("stopped" if stopped else "failed", messages, str(problem))
            if full:
                raise problem from None
            raise

    def _set_up(self, run: str, hub: Hub) -> Rounds:
        """Blocks. Leaves the folder with a checkpoint to go on from."""
        settings, folder, corpus = self.settings, self._folder, self._corpus
        self._corpus = None
        if not self._resumed:
            folder.begin(settings)
            self.resumable = True
        folder.spool.create()
        clients = Clients(settings, corpus, folder.spool)
        progress = self._resumed or Progress(run=run, data=clients.fingerprint)
        if progress.data != clients.fingerprint:
            folder.spool.close()
            raise InputError(
                f"The {settings.dataset} data differs from what the run in {folder.path} began "
                "with; give the --data-dir that it had."
            )
        if self._resumed:
            folder.begin(settings)
            self.resumable = True
        else:
            seed_everything(derive_seed(settings.seed, "init"), self._task.processor)
            folder.checkpoints.save(Checkpoint(progress, self._algorithm.init(self._task)))
        records = self._records[: progress.round]
        folder.write_rounds(records)
        folder.checkpoints.keep(first=0, last=progress.round)
        test_set = None
        if corpus and self.evaluates:
            test_set = TestSet(self._task, self._task.batches(corpus.test), self._algorithm, folder)
        self._evaluator = Evaluator(
            folder,
            records[-1] if records else None,
            test_set,
            self._executors.evaluation,
            partial(self._round_finished, hub),
        )
        fleet = ServerFleet(
            settings,
            run,
            clients,
            hub.dispatcher,
            folder.spool,
            self._executors.rounds,
            self._observer,
        )
        return Rounds(
            settings, self._algorithm, folder, hub, clients, fleet, self._evaluator, progress
        )

    def _round_finished(self, hub: Hub, record: Round) -> None:
        hub.endpoint.announce(result=Result(**record.model_dump(include=set(Result.model_fields))))
        self._observer.round_finished(record)

    async def _train(self, rounds: Rounds) -> None:
        done = rounds.progress.round
        for number in range(len(self._records) + 1, done + 1):
            checkpoint = await self._compute(self._folder.checkpoints.load, number)
            if record := checkpoint.progress.record:
                await rounds.evaluator.add(record)
        if await rounds.is_done():
            await rounds.evaluator.catch_up()
            return
        devices = await self._await_devices(rounds.hub)
        if self.settings.pin_clients:
            await self._pin(rounds, devices)
        self._observer.started(self.settings, len(devices), done)
        await rounds.run()

    async def _await_devices(self, hub: Hub) -> list[str]:
        dispatcher, needed = hub.dispatcher, self.settings.devices
        while len(present := dispatcher.present) < needed:
            self._observer.waiting(len(present), needed)
            dispatcher.arrival.clear()
            await wait_for(dispatcher.arrival, 1)
            await asyncio.sleep(0.05)  # Agents that were waiting all answer at once.
        return present

    async def _pin(self, rounds: Rounds, devices: list[str]) -> None:
        earlier, clients = rounds.progress.homes, rounds.clients
        clients.pin(devices, earlier)
        await self._compute(self._folder.write_homes, clients.homes)
        if clients.homes != earlier:
            log.info("Staging each client's shard on its device, as clients.json lists them.")
            await rounds.fleet.stage()
            await rounds.checkpoint_homes()

    async def _conclude(
        self, status: Status, messages: MessageLog, error: str | None = None
    ) -> Summary:
        await self._executors.evaluation.run(lambda: None)  # It may be recording one more round.
        await self._compute(self._folder.spool.close)  # First, as that frees room on a full disk.
        with suppress(OSError):
            messages.flush()
        self.summary = await self._compute(self._write_results, status, error or None)
        return self.summary

    def _write_results(self, status: Status, error: str | None) -> Summary:
        """The model that is saved is always that of the last line in `rounds.jsonl`."""
        last = self._evaluator and self._evaluator.last
        number, digest = last.round if last else 0, None
        try:
            models = self._algorithm.export(self._folder.checkpoints.load(number).state)
            digest = self._folder.write_models(models)
        except Exception:
            if status == "finished":
                raise
        summary = Summary(
            status=status,
            rounds=number,
            accuracy=last and last.accuracy,
            loss=last and last.loss,
            elapsed_s=last.elapsed_s if last else 0.0,
            model_sha256=digest,
            error=error,
        )
        self._folder.write_summary(summary)
        return summary
