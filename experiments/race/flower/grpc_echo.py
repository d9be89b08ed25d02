"""fedmq's `echo` on Flower's gRPC API, with NumPy alone."""

import os
import sys
from pathlib import Path

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import GetPropertiesIns, parameters_to_ndarrays
from timed import TimedFedAvg


class Echo(NumPyClient):
    def __init__(self, number):
        self.number = number

    def get_properties(self, config):
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return {"memory": pages * os.sysconf("SC_PAGE_SIZE")}

    def fit(self, parameters, config):
        parameters[0] += self.number + 1
        return parameters, 1, {}


class EchoFedAvg(TimedFedAvg):
    def all_connected(self, client_manager):
        """A client is at its smallest before it has seen a model."""
        (proxy,) = client_manager.sample(1)
        answer = proxy.get_properties(GetPropertiesIns({}), timeout=None, group_id=0)
        self.record["idle"] = answer.properties["memory"]


def server(address, out, clients, rounds, parameters):
    strategy = EchoFedAvg([np.zeros(int(parameters), np.float32)], int(clients), int(clients))
    strategy.serve(address, int(rounds))
    (values,) = parameters_to_ndarrays(strategy.latest)
    strategy.save(out, range=[float(values.min()), float(values.max())])


def client(address, number, *_):
    start_client(server_address=address, client=Echo(int(number)).to_client(), insecure=True)


if __name__ == "__main__":
    {"server": server, "client": client}[sys.argv[1]](*sys.argv[2:])
