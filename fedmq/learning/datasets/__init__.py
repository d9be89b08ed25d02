"""Benchmark data sets, read from their publishers' files into numpy arrays."""

from fedmq.learning.datasets.catalogue import BENCHMARKS, Benchmark, benchmark
from fedmq.learning.datasets.copies import default_data_dir
from fedmq.learning.datasets.download import Progress, fetch
from fedmq.learning.datasets.errors import DatasetMissing
from fedmq.learning.datasets.images import Images, Split
from fedmq.learning.datasets.loading import count, load, load_pooled, load_texts, locate

__all__ = [
    "BENCHMARKS",
    "Benchmark",
    "DatasetMissing",
    "Images",
    "Progress",
    "Split",
    "benchmark",
    "count",
    "default_data_dir",
    "fetch",
    "load",
    "load_pooled",
    "load_texts",
    "locate",
]
