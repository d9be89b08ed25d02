"""A GPU is used by default where there is one, so every algorithm must keep its tensors apart."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from fedmq.learning.training import hardware
from fedmq.server import plan
from tests.algorithms.conformance.cases import CASES, parameters
from tests.support import stand_in_gpu
from tests.support.simulations import pis, simulate

pytestmark = pytest.mark.skipif(not stand_in_gpu.POSSIBLE, reason="needs a newer torch")

BRIEF = {"rounds": 2, "partition.max_samples": 8, "evaluation.every": 2}
FLEET = pis(3, device={"samples_per_second": 50})


def _use_the_gpu():
    torch.set_num_threads(1)
    gpu = torch.device("cuda") if torch.cuda.is_available() else stand_in_gpu.install()
    hardware.choose_processor = plan.choose_processor = lambda _: gpu


def _simulate(out, settings):
    return simulate(out, FLEET, settings | BRIEF, timing_only=False)


def _add_a_cpu_tensor():
    torch.ones(2, device=hardware.choose_processor("auto")) + torch.ones(2)


@pytest.fixture(scope="module")
def with_gpu():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use_the_gpu) as process:
        yield lambda *call: process.submit(*call).result()


def test_a_tensor_left_on_the_cpu_would_be_noticed(with_gpu):
    with pytest.raises(RuntimeError, match="two devices"):
        with_gpu(_add_a_cpu_tensor)


@pytest.mark.parametrize("case", parameters(CASES, ["fedavg", "feddf", "heterofl", "sl"]))
def test_it_runs_on_a_gpu(with_gpu, tmp_path, case, settings):
    first, last = with_gpu(_simulate, tmp_path, settings)

    assert (first["missing"], last["missing"]) == ({}, {})
    assert last["loss"] > 0
