"""One schema from every device's description."""

import math
from collections.abc import Iterable, Mapping, Sequence

from fedmq.data_settings import DataSettings
from fedmq.learning.userdata.errors import DataError
from fedmq.learning.userdata.names import class_key, class_name, column_key, natural_order
from fedmq.learning.userdata.schema import (
    GAP_FACTOR,
    MOST_CODES,
    MOST_NAMES,
    Description,
    Moments,
    Scale,
    Schema,
)

Devices = Mapping[str, Description]


def agree(descriptions: Devices, settings: DataSettings) -> Schema:
    """The columns, classes and scaling that suit all the devices, whatever their order."""
    if not descriptions:
        raise DataError("No device has described its data.")
    devices = dict(sorted(descriptions.items()))
    first = next(iter(devices.values()))
    _require_same("kind of data", {name: each.kind for name, each in devices.items()})
    columns = _columns(devices, settings)
    _require_same("shape of sample", {name: each.shape for name, each in devices.items()})

    classes = target_scale = None
    if _is_regression(devices, settings):
        targets = {name: each.targets for name, each in devices.items() if each.targets}
        _require_same("number of targets", {name: len(each) for name, each in targets.items()})
        target_scale = _pool(targets.values() or [[Moments()]])
    else:
        classes = _classes(devices, settings)
    outputs = len(target_scale.mean if target_scale else classes or ())
    return Schema(
        kind=first.kind,
        input_shape=(*first.shape[:-1], first.shape[-1] + (outputs if settings.horizon else 0)),
        columns=columns,
        interval=_interval(devices),
        input_scale=_pool(_in_order(each, columns) for each in devices.values()),
        classes=classes,
        target_scale=target_scale,
        settings=settings,
    )


def _require_same(what: str, values: Mapping[str, object]) -> None:
    first = next(iter(values), "")
    for name, value in values.items():
        if value != values[first]:
            raise DataError(
                f"Devices must have the same {what}, but {first} has {values[first]} "
                f"and {name} has {value}."
            )


def _columns(devices: Devices, settings: DataSettings) -> tuple[str, ...]:
    """As the first device orders and spells them."""
    found = {column_key(column) for each in devices.values() for column in each.ignored}
    for column in settings.ignore:
        if column_key(column) not in found:
            raise DataError(f"No table has the column {column!r}; remove it from data.ignore.")
    owners: dict[str, tuple[str, str]] = {}
    for name, description in devices.items():
        for column in description.columns:
            owners.setdefault(column_key(column), (column, name))
    for name, description in devices.items():
        if lacking := owners.keys() - set(map(column_key, description.columns)):
            column, owner = owners[min(lacking)]
            raise DataError(
                f"Device {name} lacks the column {column!r}, which {owner} has; "
                "add it there or list it in data.ignore."
            )
    return tuple(column for column, _ in owners.values())


def _in_order(description: Description, columns: Sequence[str]) -> Sequence[Moments]:
    if not columns:
        return description.features
    by_key = dict(zip(map(column_key, description.columns), description.features, strict=True))
    return [by_key[column_key(column)] for column in columns]


def _pool(devices: Iterable[Sequence[Moments]]) -> Scale:
    """The mean and deviation that each column would have with all the data in one place."""
    means, deviations = [], []
    for parts in zip(*devices, strict=True):
        count = sum(part.count for part in parts) or 1
        mean = math.fsum(part.count * part.mean for part in parts) / count
        spread = math.fsum(part.count * (part.variance + (part.mean - mean) ** 2) for part in parts)
        deviation = math.sqrt(spread / count)
        means.append(mean)
        # A constant column's deviation is rounding noise, which must not be magnified.
        deviations.append(deviation if deviation > 1e-12 * abs(mean) else 1.0)
    return Scale(mean=tuple(means), deviation=tuple(deviations))


def _interval(devices: Devices) -> float | None:
    steps = sorted((each.interval, name) for name, each in devices.items() if each.interval)
    if not steps:
        return None
    (short, fast), (long, slow) = steps[0], steps[-1]
    if long > GAP_FACTOR * short:
        raise DataError(
            f"Device {fast} has a row every {short:g} s and {slow} every {long:g} s, so their "
            "windows differ in length; resample one, or set data.max_gap to accept that."
        )
    return short


def _is_regression(devices: Devices, settings: DataSettings) -> bool:
    if settings.classes or settings.problem != "auto":
        return settings.problem == "regression"
    holders = {each.labels: name for name, each in devices.items() if each.labels}
    if not holders:
        raise DataError(
            "No device has enough samples to describe its labels in private; "
            "set data.classes or data.problem=regression."
        )
    if "names" in holders:
        if numeric := [name for kind, name in holders.items() if kind != "names"]:
            raise DataError(
                f"Labels are text on {holders['names']} but numbers on {numeric[0]}; "
                "make them alike or set data.problem=classification."
            )
        return False
    if "quantities" in holders:
        return True
    codes = {code for each in devices.values() for code in each.classes}
    if "unclear" in holders or len(codes) > MOST_CODES:
        raise DataError(
            f"The labels are over {MOST_CODES} different whole numbers, which could be "
            "classes or quantities; set data.problem to classification or regression."
        )
    return False


def _classes(devices: Devices, settings: DataSettings) -> tuple[str, ...]:
    if settings.classes:
        classes = list(dict.fromkeys(map(class_name, settings.classes)))
    else:
        found = {class_name(label) for each in devices.values() for label in each.classes}
        classes = sorted(found, key=natural_order)
        spellings: dict[str, str] = {}
        for label in classes:
            if (other := spellings.setdefault(class_key(label), label)) != label:
                raise DataError(
                    f"The classes {other!r} and {label!r} look like one class; "
                    "set data.classes to a list with one of them, or with both."
                )
    if not 2 <= len(classes) <= MOST_NAMES:
        raise DataError(
            f"Classification needs 2 to {MOST_NAMES} classes, but the data names {len(classes)}; "
            "check data.label, list data.classes, or set data.problem=regression."
        )
    return tuple(classes)
