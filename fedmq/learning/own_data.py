"""A user's data as a training part and a held-out part, from a path or from a task's function."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, default_collate

from fedmq.errors import InputError
from fedmq.learning.batches import Batches, Rows, TensorBatches
from fedmq.learning.task import Task
from fedmq.learning.task_file import call, place_of
from fedmq.learning.userdata import Source, open_source
from fedmq.settings import Method

Parts = tuple[Batches, Batches]

_loaded: dict[Path, tuple[Hashable, Parts]] = {}


def private_source(method: Method, data_dir: Path | None) -> Source:
    """The server names the path, so it may reach only what the owner has offered."""
    if data_dir is None:
        raise InputError("its agent has no --data-dir, so it has no private data")
    path = Path(os.path.normpath(data_dir / str(method.dataset)))
    if not path.is_relative_to(os.path.normpath(data_dir)):
        raise InputError(f"--dataset {method.dataset} lies outside its agent's --data-dir")
    return open_source(path, method.data)


def private_parts(task: Task, data_dir: Path | None) -> Parts:
    """This device's data as it is now. Files are parsed again only if they have changed."""
    if (schema := task.recipe.preprocessing) is None:
        return task_parts(task, data_dir)
    source = private_source(task.method, data_dir)
    key = (source.stamp(), source.path, schema)
    folder = data_dir or Path()
    if folder not in _loaded or _loaded[folder][0] != key:
        _loaded.pop(folder, None)  # First, so that old and new are never in memory together.
        _loaded[folder] = key, source.load(schema)
    return _loaded[folder][1]


def task_parts(task: Task, data_dir: Path | None) -> Parts:
    if (load := task.file.load_data) is None:
        raise InputError(f"{task.file.path} has no load_data.")
    loaded = call(load, data_dir or Path())
    parts: Parts
    if _is_pair(loaded) and all(isinstance(part, Dataset | tuple) for part in loaded):
        parts = as_batches(loaded[0], place_of(load)), as_batches(loaded[1], place_of(load))
    else:
        parts = _split(as_batches(loaded, place_of(load)), task.method.data.holdout)
    if not len(parts[0]):
        raise InputError(f"{place_of(load)} gives no sample to train on.")
    return parts


def as_batches(data: Any, origin: str) -> Batches:
    """`data` is a torch Dataset of (input, target), or a pair of arrays."""
    if isinstance(data, IterableDataset):
        return _Items(list(iter(data)), origin)
    if isinstance(data, Dataset | list):
        return _Items(data, origin)
    if not _is_pair(data):
        raise InputError(
            f"{origin} returns {type(data).__name__}, not a torch Dataset or (inputs, targets)."
        )
    try:
        inputs = {k: _tensor(v) for k, v in data[0].items()} if type(data[0]) is dict else None
        batches = TensorBatches(inputs or _tensor(data[0]), _tensor(data[1]))
    except (TypeError, ValueError):
        raise InputError(
            f"{origin} returns arrays that hold something else than numbers."
        ) from None
    for values in inputs.values() if inputs else [batches.inputs]:
        if len(values) != len(batches):
            raise InputError(f"{origin} returns {len(values)} inputs but {len(batches)} targets.")
    return batches


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    return torch.from_numpy(np.require(np.asarray(values), requirements=["C", "W"]))


def _split(data: Batches, holdout: float) -> Parts:
    """Sample n stays on its side as more are added after it."""
    held = torch.from_numpy(np.random.RandomState(0).random_sample(len(data)) < holdout)
    return Rows(data, (~held).nonzero().flatten()), Rows(data, held.nonzero().flatten())


@dataclass(frozen=True)
class _Items:
    """Each sample is fetched when it is drawn, so a Dataset may read from disk and augment."""

    dataset: Any
    origin: str

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, rows: Tensor) -> tuple[Any, Tensor]:
        items = [self.dataset[row] for row in rows.tolist()]
        if not isinstance(items[0], Sequence) or len(items[0]) != 2:
            raise InputError(f"{self.origin} gives samples that are not (input, target).")
        try:
            inputs, targets = default_collate(items)
        except (TypeError, RuntimeError) as error:
            raise InputError(f"{self.origin} gives samples that do not stack: {error}") from None
        if not isinstance(targets, Tensor):
            raise InputError(f"{self.origin} gives targets that are not numbers or tensors.")
        return inputs, targets
