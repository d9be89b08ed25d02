"""The run's clients: the data of each, and the device that it must stay on, if any."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle

import numpy as np

from fedmq.blobs import digest_of
from fedmq.learning import payloads
from fedmq.learning.payloads import Weights
from fedmq.learning.recipe import Recipe
from fedmq.protocol.messages import BlobRef, Shard
from fedmq.server.corpus import Corpus
from fedmq.server.spool import Spool
from fedmq.settings import Settings


class Clients:
    def __init__(self, settings: Settings, corpus: Corpus, spool: Spool) -> None:
        """Blocks: it writes the shards to the spool, so that they need no memory afterwards."""
        self.inputs: dict[str, BlobRef] = {}
        """What goes with every job."""
        self.frozen: dict[str, BlobRef] = {}
        """What goes with every job that has weights."""
        self.homes: dict[int, str] = {}
        self._settings = settings
        self._spool = spool
        self._sizes = [len(rows) for rows in corpus.shards]
        self._shards = [
            Shard(
                dataset=corpus.task.benchmark.name if corpus.task.benchmark else "own",
                rows=spool.put_lasting(payloads.encode({"rows": rows.astype(np.int32)})),
                samples=spool.put_lasting(payloads.encode(corpus.samples(rows, spool.lasting))),
            )
            for rows in corpus.shards
        ]
        if corpus.test_samples and settings.training.epoch_accuracy:
            test = payloads.encode(corpus.test_samples(spool.lasting))
            self.inputs["test"] = spool.put_lasting(test, shared=True)
        self.brief(corpus.task.recipe)

    def brief(self, recipe: Recipe, frozen: Weights | None = None) -> None:
        """Blocks. Sets what devices are told, and the parameters that they are sent only once."""
        # Without defaults, so that a setting added by a later release changes no job's identity.
        told = recipe.model_dump(mode="json", exclude_defaults=True)
        self.inputs["recipe"] = self._spool.put_standing(payloads.encode(told))
        if frozen:
            self.frozen = {"frozen": self._spool.put_lasting(payloads.encode(frozen), shared=True)}

    @property
    def count(self) -> int:
        return len(self.homes) if self._settings.data.private else self._settings.clients

    @property
    def fingerprint(self) -> str:
        """Changes if any client's data on the server does."""
        return digest_of(shard.samples.digest.encode() for shard in self._shards)

    def shard(self, client: int) -> Shard | None:
        return self._shards[client] if self._shards else None

    def max_samples(self, client: int) -> int:
        return self._sizes[client] if self._sizes else self._settings.fleet.max_samples

    def home(self, client: int) -> str | None:
        return self.homes.get(client)

    def enrol(self, devices: Iterable[str]) -> None:
        """Make each device, with its private data, a new client."""
        for name in sorted(devices, key=natural_order):
            self.homes[len(self.homes)] = name

    def pin(self, devices: Sequence[str], earlier: Mapping[int, str]) -> None:
        """Deal the clients to `devices` in turn, keeping each `earlier` device that is there."""
        there, taken = set(devices), set(earlier.values())
        dealt = cycle(sorted(devices, key=lambda name: (name in taken, natural_order(name))))
        self.homes = {
            client: earlier[client] if earlier.get(client) in there else next(dealt)
            for client in range(self.count)
        }


def natural_order(name: str) -> list[str]:
    """A key that puts pi-2 before pi-10."""
    return [part.zfill(64) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
