"""What an agent and its worker say to each other: msgpack frames, each after its length."""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgpack

from fedmq.blobs import Blob
from fedmq.budgets import Allowance
from fedmq.executors import Done, Work

LENGTH = struct.Struct("<Q")

Frame = dict[str, Any]


def pack(job: int, kind: str, fields: Mapping[str, Any] | None = None) -> bytes:
    body = msgpack.packb(
        [job, kind, fields or {}], default=_plain, unicode_errors="surrogateescape"
    )
    packed: bytes = LENGTH.pack(len(body)) + body
    return packed


def unpack(body: bytes) -> tuple[int, str, Frame]:
    job, kind, fields = msgpack.unpackb(body, unicode_errors="surrogateescape")
    return job, kind, fields


def to_work(fields: Frame) -> Work:
    inputs = {name: to_blob(blob) for name, blob in fields["inputs"].items()}
    folders = {name: fields[name] and Path(fields[name]) for name in ("data_dir", "output_dir")}
    allowance = Allowance(**fields["allowance"])
    return Work(**{**fields, **folders, "inputs": inputs, "allowance": allowance})


def to_done(fields: Frame) -> Done:
    blobs = {name: fields[name] and to_blob(fields[name]) for name in ("blob", "state")}
    return Done(**{**fields, **blobs})


def _plain(value: Blob | Allowance | Path) -> Any:
    if isinstance(value, Allowance):
        return vars(value)
    return [value.digest, value.size, value.source] if isinstance(value, Blob) else str(value)


def to_blob(fields: list[Any]) -> Blob:
    digest, size, source = fields
    return Blob(digest, size, Path(source) if isinstance(source, str) else source)
