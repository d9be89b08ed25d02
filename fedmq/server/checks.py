"""What a reply must satisfy before an algorithm sees it."""

import math
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from fedmq.blobs import Blob
from fedmq.learning import payloads
from fedmq.learning.compression import unpack
from fedmq.learning.payloads import Payload
from fedmq.protocol.codec import map_leaves
from fedmq.protocol.limits import ProtocolError
from fedmq.server.observer import finite_scores

_MAY_BE_INFINITE = " with infinities"


class Rejected(Exception):
    """The text completes "its update was rejected, as ..."."""


class _Envelope(BaseModel):
    payload: dict[str, Any] = {}
    epochs: list[dict[str, float]] = []


def layout_of(example: Payload) -> Any:
    """`example` with each leaf replaced by a description, such as "float32[16, 3]"."""

    def describe(leaf: Any) -> str:
        # A mask of -inf, as attention layers keep, is no sign of divergence.
        return _kind(leaf) + ("" if _finite(leaf) else _MAY_BE_INFINITE)

    return map_leaves(describe, example)


def size_limit(example: Payload) -> int:
    """Room for a reply like `example`, with its text and its scores."""
    return sum(map(len, payloads.encode(example))) + 2**20


def check_samples(samples: int, least: int, most: int) -> None:
    if samples < least:
        raise Rejected(f"it claims {samples} samples")
    if samples > most:
        raise Rejected(f"it claims {samples:,} samples and can have at most {most:,}")


def check_reply(blob: Blob, layout: Any) -> list[dict[str, float | None]]:
    """Blocks. Returns the scores after each local epoch, which travel with the payload."""
    try:
        envelope = _Envelope.model_validate(payloads.load(blob))
    except ProtocolError as error:
        raise Rejected(str(error)) from None
    except ValidationError:
        raise Rejected("it is not laid out as a reply") from None
    _check(envelope.payload, layout, "")
    return [finite_scores(scores) for scores in envelope.epochs]


def read_mapping(blob: Blob) -> Payload:
    try:
        payload = payloads.load(blob)
    except ProtocolError as error:
        raise Rejected(str(error)) from None
    if not isinstance(payload, dict):
        raise Rejected("it is not laid out as a payload")
    return payload


def unpack_or_reject(payload: Payload, base: Payload | None, most_bytes: int) -> Payload:
    try:
        return unpack(payload, base, most_bytes)
    except ProtocolError as error:
        raise Rejected(str(error)) from None


def check_finite(payload: Payload) -> Payload:
    _check(dict(payload), None, "")
    return payload


def _check(value: Any, layout: Any, path: str) -> None:
    """With `layout` None, any structure will do."""
    where = repr(path[:200]) if path else "it"
    if layout is not None:
        found, expected = _kind(value), layout if isinstance(layout, str) else _kind(layout)
        if found != expected.removesuffix(_MAY_BE_INFINITE):
            raise Rejected(f"{where} is {found} and should be {expected}")
    if isinstance(value, dict | list):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        if isinstance(layout, dict):
            if lacking := [key for key in layout if key not in value]:
                raise Rejected(f"{where} lacks {lacking[0]!r}")
            if extra := [key for key in keys if key not in layout]:
                raise Rejected(f"{where} has an unexpected {str(extra[0])[:80]!r}")
        for key in keys:
            _check(value[key], layout and layout[key], f"{path}/{key}" if path else str(key))
    elif not _finite(value):
        if torch.as_tensor(value).isnan().any():
            raise Rejected(f"{where} holds NaN")
        if not (layout and layout.endswith(_MAY_BE_INFINITE)):
            raise Rejected(f"{where} holds an infinity")


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, list):
        return f"a list of {len(value)}"
    if isinstance(value, int | float):
        return "a number"
    if hasattr(value, "__array__"):
        return _kind(torch.as_tensor(value) if value.ndim else value.item())
    return "a mapping" if isinstance(value, dict) else f"a {type(value).__name__}"


def _finite(value: Any) -> bool:
    if isinstance(value, Tensor) and _is_plain(value):
        # NumPy keeps to this thread, where torch would wait for a core for each of its own.
        with np.errstate(over="ignore", invalid="ignore"):
            values = value.detach().numpy().reshape(-1)
            if math.isfinite(np.einsum("i->", values)):
                return True
    if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
        value = value.float() if value.itemsize == 1 else value
        # A finite sum settles it in one pass with no copy; any other may be a mere overflow.
        return bool(value.sum().isfinite() or value.isfinite().all())
    return not isinstance(value, float) or math.isfinite(value)


def _is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not tensor.is_neg()
    return tensor.dtype == torch.float32 and tensor.is_cpu and dense
