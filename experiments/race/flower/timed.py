"""Flower's FedAvg on its gRPC API, noting when the first round begins and each round ends."""

import json
import time
from pathlib import Path

from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg


class TimedFedAvg(FedAvg):
    def __init__(self, weights, clients, per_round, **options):
        super().__init__(
            fraction_fit=per_round / clients,
            fraction_evaluate=0,
            min_fit_clients=per_round,
            min_available_clients=clients,
            accept_failures=False,
            initial_parameters=ndarrays_to_parameters(weights),
            **options,
        )
        self.record = {"times": [], "samples": 0}
        self.latest = None

    def configure_fit(self, server_round, parameters, client_manager):
        if server_round == 1:
            client_manager.wait_for(self.min_available_clients)
            self.all_connected(client_manager)
            self.record["times"].append(time.time())
        return super().configure_fit(server_round, parameters, client_manager)

    def all_connected(self, client_manager):
        pass

    def aggregate_fit(self, server_round, results, failures):
        if failures:
            raise SystemExit(f"A client failed: {failures[0]!r}")
        self.record["samples"] += sum(result.num_examples for _, result in results)
        return super().aggregate_fit(server_round, results, failures)

    def evaluate(self, server_round, parameters):
        if not server_round:
            return None  # fedmq does not score the starting weights either.
        self.latest = parameters
        scores = super().evaluate(server_round, parameters)
        self.record |= scores[1] if scores else {}
        self.record["times"].append(time.time())
        return scores

    def serve(self, address, rounds):
        start_server(server_address=address, config=ServerConfig(rounds), strategy=self)

    def save(self, path, **more):
        Path(path).write_text(json.dumps(self.record | more))
