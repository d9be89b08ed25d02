"""The data that the server holds: what it divides among clients, and what it scores on."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedmq.errors import InputError
from fedmq.learning import datasets
from fedmq.learning.batches import Batches
from fedmq.learning.own_data import as_batches, task_parts
from fedmq.learning.partition import partition
from fedmq.learning.payloads import Payload
from fedmq.learning.task import Task, to_samples
from fedmq.learning.task_file import call, place_of
from fedmq.learning.userdata import Part, agree, open_source
from fedmq.protocol.codec import map_leaves
from fedmq.server.plan import Plan

Rows = NDArray[np.int64]

_ROWS_AT_ONCE = 256


@dataclass
class Corpus:
    task: Task
    shards: list[Rows]
    """Each client's row numbers. Empty where the devices have the data, or none is needed."""
    samples: Callable[[Rows, Path], Payload]
    """Those rows as they travel. The folder is for what does not fit in memory."""
    test: Batches | None = None
    test_samples: Callable[[Path], Payload] | None = None
    first_batch: Batches | None = None
    scored_on_devices: bool = False
    held_out: Callable[[int, Path], Payload] | None = None
    """A client's own "test" samples as they travel, and its "validation" ones if it has any."""
    public: Callable[[Task], Payload] | None = None
    """The public set as it travels. It waits for the task, as private data is agreed on late."""


def read_corpus(plan: Plan, progress: datasets.Progress) -> Corpus:
    """Blocks. Reading the data is what checks it."""
    settings, task = plan.settings, plan.task()
    if not plan.algorithm.needs_data:
        return Corpus(task, [], _nothing)
    if settings.data.private:
        corpus = Corpus(task, [], _nothing, scored_on_devices=not plan.file.load_test_data)
    elif task.benchmark:
        corpus = _benchmark(plan, task, task.benchmark.name, progress)
    else:
        corpus = _own(plan, task)
    if load := plan.file.load_test_data:
        test = corpus.test = as_batches(call(load, settings.data_dir or Path()), place_of(load))
        if not len(test):
            raise InputError(f"{place_of(load)} gives no sample.")
    return corpus


def _nothing(rows: Rows, scratch: Path) -> Payload:
    return {}


def _benchmark(plan: Plan, task: Task, name: str, progress: datasets.Progress) -> Corpus:
    settings = plan.settings
    datasets.fetch(name, settings.data_dir, progress)
    train = datasets.load(name, "train", settings.data_dir)
    shards = partition(train.labels, settings.clients, settings.alpha, settings.seed)
    test = to_samples(datasets.load(name, "test", settings.data_dir))

    def samples(rows: Rows, _: Path) -> Payload:
        return to_samples(datasets.Images(train.pixels[rows], train.labels[rows]))

    first = task.batches(samples(shards[0][: settings.batch_size], Path()))
    return Corpus(task, shards, samples, task.batches(test), lambda _: test, first)


def _own(plan: Plan, task: Task) -> Corpus:
    settings = plan.settings
    train: Batches
    test: Batches
    if settings.dataset:
        source = open_source(Path(settings.dataset), settings.data)
        schema = agree({settings.dataset: source.describe()}, settings.data)
        task, (train, test) = plan.task(schema), source.load(schema)
    else:
        train, test = task_parts(task, settings.data_dir)
    if settings.noisy_clients and not task.classes:
        raise InputError("--noisy-clients needs data whose classes are known.")
    labels = _labels(train) if settings.alpha else np.zeros(len(train), np.int64)
    shards = partition(labels, settings.clients, settings.alpha, settings.seed)
    corpus = Corpus(task, shards, lambda rows, scratch: _collect(train, rows, scratch))
    corpus.first_batch = train
    if len(test):
        corpus.test = test
        corpus.test_samples = lambda scratch: _collect(test, np.arange(len(test)), scratch)
    return corpus


def _labels(data: Batches) -> Rows:
    if isinstance(data, Part):
        labels = data.targets
    else:
        labels = torch.cat([data.take(rows)[1] for rows in _in_turns(np.arange(len(data)))])
    if labels.is_floating_point() or labels.ndim != 1:
        raise InputError("--alpha skews classes, and this data has none; leave it out.")
    return labels.long().numpy()


def _in_turns(rows: Rows) -> Iterator[Tensor]:
    return iter(torch.split(torch.from_numpy(rows), _ROWS_AT_ONCE))


def _collect(data: Batches, rows: Rows, scratch: Path) -> Payload:
    """Gathered in mapped files, since decoded images may not fit in memory."""
    columns: list[Tensor] = []

    def column(first: Tensor) -> Tensor:
        with tempfile.TemporaryFile(dir=scratch) as file:
            size = len(rows) * first[0].nbytes
            file.writelines(bytes(min(2**20, size - done)) for done in range(0, size, 2**20))
            file.flush()  # Written out, as a full disk would otherwise show as a bus error.
            space = torch.from_numpy(np.memmap(file, np.uint8, "r+"))
        columns.append(space.view(first.dtype).view(len(rows), *first.shape[1:]))
        return columns[-1]

    samples: Any = None
    done = 0
    for turn in _in_turns(rows):
        batch = dict(zip(("inputs", "targets"), data.take(turn), strict=True))
        samples = samples or map_leaves(column, batch)
        leaves: list[Tensor] = []
        map_leaves(leaves.append, batch)
        for whole, part in zip(columns, leaves, strict=True):
            whole[done : done + len(turn)] = part
        done += len(turn)
    return dict(samples)
