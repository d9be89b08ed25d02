"""The run's clients: the data of each, and the device that it must stay on, if any."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle

import numpy as np

from fedmq.blobs import digest_of
from fedmq.learning import datasets, payloads
from fedmq.learning.datasets import Images
from fedmq.learning.partition import partition
from fedmq.learning.payloads import Payload
from fedmq.learning.task import to_samples
from fedmq.protocol.messages import BlobRef, Shard
from fedmq.server.spool import Spool
from fedmq.settings import Settings


class Corpus:
    """The data that the server divides among the clients. Reading it checks it."""

    def __init__(self, settings: Settings, progress: datasets.Progress) -> None:
        datasets.fetch(settings.dataset, settings.data_dir, progress)
        self._train = datasets.load(settings.dataset, "train", settings.data_dir)
        self._rows = partition(self._train.labels, settings.clients, settings.alpha, settings.seed)
        self.test = to_samples(datasets.load(settings.dataset, "test", settings.data_dir))

    def shards(self) -> Iterator[tuple[Payload, Payload]]:
        """Each client's row numbers and samples."""
        for rows in self._rows:
            images = Images(self._train.pixels[rows], self._train.labels[rows])
            yield {"rows": rows.astype(np.int32)}, to_samples(images)


class Clients:
    def __init__(self, settings: Settings, corpus: Corpus | None, spool: Spool) -> None:
        """Blocks: it writes the shards to the spool, so that they need no memory afterwards."""
        method = payloads.encode(settings.method.model_dump(mode="json"))
        self.inputs: dict[str, BlobRef] = {"method": spool.put_standing(method)}
        """What goes with every job."""
        self.homes: dict[int, str] = {}
        self._count = settings.clients
        self._shards: list[Shard] = []
        self._sizes: list[int] = []
        for rows, samples in corpus.shards() if corpus else ():
            rows_ref = spool.put_lasting(payloads.encode(rows))
            samples_ref = spool.put_lasting(payloads.encode(samples))
            self._shards.append(Shard(dataset=settings.dataset, rows=rows_ref, samples=samples_ref))
            self._sizes.append(len(rows["rows"]))
        if corpus and settings.training.epoch_accuracy:
            self.inputs["test"] = spool.put_lasting(payloads.encode(corpus.test), shared=True)

    @property
    def fingerprint(self) -> str:
        """Changes if any client's data does."""
        return digest_of(shard.samples.digest.encode() for shard in self._shards)

    def shard(self, client: int) -> Shard | None:
        return self._shards[client] if self._shards else None

    def max_samples(self, client: int) -> int:
        return self._sizes[client] if self._sizes else 1

    def home(self, client: int) -> str | None:
        return self.homes.get(client)

    def pin(self, devices: Sequence[str], earlier: Mapping[int, str]) -> None:
        """Deal the clients to `devices` in turn, keeping each `earlier` device that is there."""
        there, taken = set(devices), set(earlier.values())
        dealt = cycle(sorted(devices, key=lambda name: (name in taken, natural_order(name))))
        self.homes = {
            client: earlier[client] if earlier.get(client) in there else next(dealt)
            for client in range(self._count)
        }


def natural_order(name: str) -> list[str]:
    """A key that puts pi-2 before pi-10."""
    return [part.zfill(64) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
