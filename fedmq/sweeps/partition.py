"""A cell that trains nothing, and records how its clients' labels are distributed."""

import json
from pathlib import Path

import numpy as np

from fedmq import config
from fedmq.errors import InputError
from fedmq.files import write_atomically
from fedmq.server.corpus import read_corpus
from fedmq.server.plan import Plan
from fedmq.sweeps.results import PARTITION_FILE, PARTITION_FORMAT


def write_partition(layer: config.Layer, folder: Path) -> None:
    corpus = read_corpus(Plan.of(config.resolve(layer)), lambda *_: None)
    if not (corpus.shards and (classes := corpus.task.classes)):
        raise InputError("A partition needs data with known classes, which the server divides.")
    labels = (np.asarray(corpus.samples(rows, folder)["targets"]) for rows in corpus.shards)
    counts = [np.bincount(own, minlength=len(classes)).tolist() for own in labels]
    content = {"format": PARTITION_FORMAT, "classes": classes, "counts": counts}
    write_atomically(folder / PARTITION_FILE, [json.dumps(content).encode()])
