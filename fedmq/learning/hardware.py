"""Set up torch for this machine, and choose where to compute."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np
import torch

from fedmq.errors import InputError


def configure(threads: int | None) -> None:
    """Prepare this process for training; `None` leaves the thread count to torch.

    Call it before any computation: a thread takes its floating-point mode from its creator.
    """
    # Adam's moments for a dead unit decay into denormals, which many CPUs handle very slowly.
    torch.set_flush_denormal(True)
    keep_freed_memory()
    if threads is not None:
        torch.set_num_threads(threads)


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def seed_everything(seed: int, processor: torch.device) -> None:
    # `torch.manual_seed` would spend a millisecond on each kind of accelerator that is absent.
    torch.default_generator.manual_seed(seed)
    if processor.type == "cuda":
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def seeded(seed: int, processor: torch.device | None = None) -> Iterator[None]:
    """For the server, which may be running inside a user's program with random state of its own."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    seed_everything(seed, processor or torch.device("cpu"))
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])


def keep_freed_memory() -> None:
    """Stop glibc from returning a step's buffers to the kernel, to be faulted in by the next.

    It keeps up to twice the largest block freed so far (see M_MMAP_THRESHOLD in mallopt(3)), so
    this frees a large one. The block is never touched, so it costs nothing under any allocator.
    """
    torch.empty(16 << 20, dtype=torch.uint8)


def choose_processor(choice: Literal["auto", "cpu", "cuda"]) -> torch.device:
    """The torch device for `choice`; "auto" means CUDA where present."""
    if choice == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if choice == "cuda":
        raise InputError("torch finds no CUDA GPU on this machine; choose 'cpu' or 'auto'.")
    return torch.device("cpu")
