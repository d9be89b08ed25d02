"""Shared blobs as retained chunks: published once, however many devices fetch them.

A chunk is published when the first device asks for it, so the fastest device sets the pace and
the server's own link is never flooded.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable
from typing import Any

from fedmq.blobs import Blob
from fedmq.protocol.chunks import chunk_count
from fedmq.protocol.messages import Chunk, Manifest, Want
from fedmq.server.jobs import JobSpec
from fedmq.transport.endpoint import Endpoint

_CLEARED_AT_ONCE = 512


class Broadcast:
    def __init__(self, endpoint: Endpoint[Any]) -> None:
        self._endpoint = endpoint
        self._topics = endpoint.topics
        self._users: Counter[str] = Counter()
        self._published: dict[str, set[int]] = {}
        self._clearing: set[str] = set()

    def needed_by(self, job: JobSpec) -> None:
        self._users.update(_shared(job))

    def done_with(self, job: JobSpec) -> None:
        for digest in _shared(job):
            self._users[digest] -= 1
            if not self._users[digest]:
                del self._users[digest]
                self._withdraw(digest)

    def publish(self, want: Want, blob: Blob, chunk_bytes: int) -> None:
        count = chunk_count(blob.size, chunk_bytes)
        if blob.digest not in self._published:
            self._published[blob.digest] = set()
            manifest = self._topics.manifest(blob.digest)
            self._endpoint.send(manifest, Manifest(chunks=count), retain=True)
        published = self._published[blob.digest]
        for index in want.chunks:
            if index < count and index not in published:
                published.add(index)
                data = blob.read(index * chunk_bytes, chunk_bytes)
                chunk = Chunk(digest=blob.digest, index=index, data=data)
                self._endpoint.send(self._topics.broadcast(blob.digest, index), chunk, retain=True)

    def reconnected(self) -> None:
        """The broker may have lost everything. What it has kept, its manifests will show."""
        self._published.clear()

    def found(self, digest: str, manifest: Manifest) -> None:
        """Clear what a crashed run, or a connection that broke, has left behind."""
        if digest not in self._published and digest not in self._clearing:
            self._clearing.add(digest)
            self._endpoint.background.start(self._clear_leftover(digest, manifest.chunks))

    def close(self) -> None:
        for digest in list(self._published):
            self._withdraw(digest)

    def _withdraw(self, digest: str) -> None:
        if digest in self._published:
            self._clear_chunks(digest, sorted(self._published.pop(digest)))
            self._endpoint.send(self._topics.manifest(digest), None, retain=True)

    async def _clear_leftover(self, digest: str, count: int) -> None:
        for start in range(0, count, _CLEARED_AT_ONCE):
            if start:
                await asyncio.sleep(0.1)
            in_use = self._published.get(digest, ())
            batch = range(start, min(start + _CLEARED_AT_ONCE, count))
            self._clear_chunks(digest, (index for index in batch if index not in in_use))
        if digest not in self._published:
            self._endpoint.send(self._topics.manifest(digest), None, retain=True)
        self._clearing.discard(digest)

    def _clear_chunks(self, digest: str, chunks: Iterable[int]) -> None:
        for index in chunks:
            self._endpoint.send(self._topics.broadcast(digest, index), None, retain=True)


def _shared(job: JobSpec) -> set[str]:
    return {ref.digest for ref in job.refs() if ref.shared}
