"""Algorithms by their `--algorithm` name."""

from fedmq import config
from fedmq.algorithms.centralised import Centralised
from fedmq.algorithms.echo import Echo
from fedmq.algorithms.fedavg import FedAvg
from fedmq.algorithms.interface import Algorithm
from fedmq.errors import unknown_name
from fedmq.settings import AlgorithmChoice

ALGORITHMS: dict[str, type[Algorithm]] = {
    "fedavg": FedAvg,
    "echo": Echo,
    "centralised": Centralised,
    "centralized": Centralised,
}


def build_algorithm(choice: AlgorithmChoice) -> Algorithm:
    if choice.name not in ALGORITHMS:
        raise unknown_name("algorithm", choice.name, ALGORITHMS)
    return config.check(ALGORITHMS[choice.name], choice.model_extra or {}, "algorithm.")
