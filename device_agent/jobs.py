"""What a worker does for each kind of job. This is the device's side that imports torch."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from fedmq.algorithms import Device
from fedmq.algorithms.registry import build_algorithm
from fedmq.blobs import Blob
from fedmq.concurrency import now
from fedmq.errors import FedmqError
from fedmq.executors import Done, Work, WorkFailed
from fedmq.learning import datasets, payloads
from fedmq.learning.batches import Batches
from fedmq.learning.hardware import choose_processor, seed_everything
from fedmq.learning.partition import noisy_clients, random_labels
from fedmq.learning.payloads import Payload
from fedmq.learning.task import Task, to_samples
from fedmq.learning.training import Tick
from fedmq.settings import Method, Processor


async def perform(work: Work, processor: Processor, tick: Tick) -> Done:
    """Do `work`, or raise `WorkFailed` with what its owner needs to see."""
    try:
        return await _Job(work, processor, tick).perform()
    except FedmqError as error:
        raise WorkFailed("error", str(error)) from None
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        raise WorkFailed("error", summary, traceback.format_exc()) from None


class _Job:
    def __init__(self, work: Work, processor: Processor, tick: Tick) -> None:
        self._work = work
        self._tick = tick
        self._seconds: dict[str, float] = {}
        self._method = Method.model_validate(self._input("method"))
        self._task = Task(self._method, choose_processor(processor))

    async def perform(self) -> Done:
        match self._work.kind:
            case "cut":
                return self._cut()
            case "stage":
                return self._answer({}, samples=1)
            case "train":
                return await self._train()
        raise FedmqError(f"This agent is too old for a job of kind {self._work.kind!r}.")

    def _cut(self) -> Done:
        """The shard from this device's own copy of the set, or nothing if it has none."""
        rows = self._input("rows")["rows"].numpy()
        try:
            images = datasets.load(self._method.dataset, "train", self._work.data_dir, rows)
        except datasets.DatasetMissing:
            return self._answer({})
        return Done(self._store(to_samples(images)), samples=len(rows))

    async def _train(self) -> Done:
        work = self._work
        with self._phase("data"):
            data, test_data = self._shard(), self._batches("test")
        with self._phase("decode"):
            algorithm = build_algorithm(self._method.algorithm)
            payload = {**self._input("shared"), **self._input("personal")}
        device = Device(self._task, work.client, work.seed, data, test_data, self._tick)
        with self._phase("train"):
            seed_everything(work.seed, self._task.processor)
            result = await algorithm.train(payload, device)
        return self._answer(
            {"payload": result, "epochs": device.epochs}, device.samples, device.steps
        )

    def _shard(self) -> Batches | None:
        if "shard" not in self._work.inputs:
            return None
        samples, method, client = self._input("shard"), self._method, self._work.client
        if client in noisy_clients(method.clients, method.noisy_clients, method.seed):
            labels = random_labels(len(samples["targets"]), self._task.classes, method.seed, client)
            samples = {**samples, "targets": labels}
        return self._task.batches(samples)

    def _batches(self, name: str) -> Batches | None:
        return self._task.batches(self._input(name)) if name in self._work.inputs else None

    def _input(self, name: str) -> Payload:
        return payloads.load(self._work.inputs[name]) if name in self._work.inputs else {}

    def _answer(self, answer: Payload, samples: int = 0, steps: int = 0) -> Done:
        with self._phase("encode"):
            blob = self._store(answer)
        return Done(blob, int(samples), steps, self._seconds)

    def _store(self, payload: Payload) -> Blob:
        return Blob.of(payloads.encode(payload), self._work.output_dir)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        began = now()
        yield
        self._seconds[name] = now() - began
