"""A table's rows as samples: single rows or sliding windows, and the hold-out."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedmq.data_settings import DataSettings
from fedmq.learning.userdata.errors import DataError
from fedmq.learning.userdata.files import lot
from fedmq.learning.userdata.labels import Labels
from fedmq.learning.userdata.names import column_key
from fedmq.learning.userdata.samples import Inputs, Samples, scattered
from fedmq.learning.userdata.schema import GAP_FACTOR, Indices, Mask, Moments, Schema
from fedmq.learning.userdata.table import Table, read_table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Gatherer:
    """Each row is stored once, however many windows it is in."""

    rows: Tensor
    offsets: Tensor | None  # from a label's row to the rows of its window

    def __call__(self, samples: Tensor) -> Tensor:
        return self.rows[samples if self.offsets is None else samples[:, None] + self.offsets]


class _Series:
    """A table cut into runs: stretches of usable rows with no gap, in which windows may lie."""

    def __init__(self, table: Table, settings: DataSettings, interval: float | None = None) -> None:
        self.table, self._settings = table, settings
        self.labels = Labels(
            table.label_numbers[:, None],
            table.label_texts,
            lambda row: f"{table.place(row)}, column {settings.label!r}",
        )
        self.has_label = self.labels.is_number | self.labels.is_text
        self.interval = interval
        self.rows: Indices = np.arange(len(table.line))
        self._starts = self._find_gaps()
        self.usable = self._find_usable()
        starts = self._starts | ~self.usable | np.roll(~self.usable, 1)
        self.run_start = _latest(starts)
        self.run_end = len(self.rows) - 1 - _latest(np.roll(starts, -1)[::-1])[::-1]

    def _find_gaps(self) -> Mask:
        """The rows that do not continue the one before."""
        table, settings = self.table, self._settings
        if not settings.time or not settings.window:
            return np.diff(table.file, prepend=-1).astype(bool)
        steps = np.diff(table.seconds)
        starts: Mask = self.rows == 0
        if settings.gaps == "ignore" or not len(steps):
            return starts
        if settings.max_gap is None:
            usual = float(np.quantile(steps, 0.5, method="lower"))
            agreed = self.interval or usual
            if not 1 / GAP_FACTOR <= usual / agreed <= GAP_FACTOR:
                raise DataError(
                    f"{table.files[0]} has a row every {usual:g} s, but the model's windows "
                    f"have one every {agreed:g} s; resample it."
                )
            self.interval = usual
        limit = settings.max_gap or GAP_FACTOR * usual
        starts[1:] = steps > limit + 1e-6  # epoch seconds in float64 are exact to a microsecond
        if settings.gaps == "error" and starts[1:].any():
            raise DataError(
                f"{table.place(int(starts[1:].argmax()) + 1)}, column {settings.time!r} follows a "
                f"gap of over {limit:g} s; set data.gaps to skip or ignore, or raise data.max_gap."
            )
        return starts

    def _find_usable(self) -> Mask:
        """The rows whose inputs are all there, or can be filled."""
        present = ~np.isnan(self.table.values)
        if self._settings.horizon:
            present = np.column_stack([present, self.has_label])
        usable = np.ones(len(self.rows), bool)
        if self._settings.empty == "drop":
            usable &= present.all(axis=1)
        elif self._settings.empty == "previous":
            for column in present.T:
                usable &= column[_latest(column | self._starts)]
        if not usable.all():
            count, first = np.count_nonzero(~usable), self.table.place(int(usable.argmin()))
            log.info("Left out %d rows with empty cells; the first is %s.", count, first)
        return usable

    def inputs(self, schema: Schema) -> Inputs:
        settings, keys = self._settings, list(map(column_key, self.table.columns))
        rows = torch.empty(len(self.rows), schema.input_shape[-1])
        for column, name in enumerate(schema.columns):
            if column_key(name) not in keys:
                raise DataError(f"{self.table.files[0]} has no column {name!r}.")
            values = self.table.values[:, keys.index(column_key(name))]
            rows[:, column] = schema.input_scale.of(column).apply(values)
        if settings.horizon:
            past = self.labels.encode(schema)
            if schema.classes:
                past = torch.eye(schema.outputs)[past].where(past[:, None] >= 0, torch.nan)
            rows[:, len(schema.columns) :] = past
        if settings.empty == "previous":
            for filled in rows.numpy().T:
                filled[:] = filled[_latest(~np.isnan(filled))]
        rows.nan_to_num_(0.0)  # the mean, once scaled
        offsets = (
            torch.arange(1 - settings.window, 1) - settings.horizon if settings.window else None
        )
        return _Gatherer(rows, offsets)


def _latest(marked: Mask) -> Indices:
    """For each row, the last marked one at or before it (or the first row)."""
    return np.maximum.accumulate(np.where(marked, np.arange(len(marked)), 0))


class TableSamples(Samples):
    kind = "table"

    def __init__(self, path: Path, files: list[Path], settings: DataSettings) -> None:
        table = read_table(files, settings)
        self._series = series = _Series(table, settings)
        self.labels, self.interval = series.labels, series.interval
        self.columns, self.ignored = table.columns, tuple(sorted(table.ignored))
        width = len(table.columns)
        self.shape = (settings.window, width) if settings.window else (width,)

        reach = (settings.window or 1) - 1 + settings.horizon  # from a window's start to its label
        start = series.rows - reach - series.run_start
        is_sample = series.usable & series.has_label & (start >= 0) & (start % settings.stride == 0)
        if settings.time or settings.window:
            cut = _cuts(table, settings)
            self._is_training = series.rows < cut
            # A forecast may look back into the training part, as it will in use, but is made
            # after the last label trained on. Other windows share no row with training.
            held_out = series.rows >= cut + (settings.horizon - 1 if settings.horizon else reach)
        else:
            # Files differ in phase, or the first row of every one would fall on the same side.
            phases = [0 if file == path else lot(file.name) for file in table.files]
            held_out = scattered(table.position, settings.holdout, np.array(phases)[table.file])
            self._is_training = ~held_out
        self.training = np.flatnonzero(is_sample & self._is_training)
        self.held_out = np.flatnonzero(is_sample & held_out)

    def moments(self) -> list[Moments]:
        rows = self._is_training & self._series.usable
        return [Moments.of(column[rows]) for column in self._series.table.values.T]

    def inputs(self, schema: Schema) -> Inputs:
        return self._series.inputs(schema)


def _cuts(table: Table, settings: DataSettings) -> Indices:
    """For each row, the first held-out row of its recording: all the log, or its own file."""
    recording = np.zeros_like(table.file) if settings.time else table.file
    counts = np.bincount(recording)
    cuts = np.cumsum(counts) - np.floor(counts * settings.holdout + 1e-9).astype(np.intp)
    if settings.time and len(cuts) and cuts[0] < len(recording):
        # Rows with the same time stay together, and the earliest always train.
        tied = np.flatnonzero(table.seconds == table.seconds[cuts[0]])
        cuts[0] = tied[0] or tied[-1] + 1
    return cuts[recording]


def unlabelled(files: list[Path], schema: Schema) -> tuple[list[str], Inputs, Indices]:
    settings = schema.settings
    table = read_table(files, settings, schema.columns)
    series = _Series(table, settings, schema.interval)
    fits = series.rows - series.run_start >= (settings.window or 1) - 1
    # Strides count back from the newest row, whose forecast is the one most wanted.
    in_step = (series.run_end - series.rows) % settings.stride == 0
    ends = np.flatnonzero(series.usable & fits & in_step)
    names = [
        table.time_texts[end] or (table.place(end) if len(files) > 1 else str(table.line[end]))
        for end in ends.tolist()
    ]
    return names, series.inputs(schema), ends + settings.horizon
