"""fedmq's `echo` as a Flower app, for a SuperLink and its SuperNodes, with NumPy alone."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    (values,) = message.content["arrays"].to_numpy_ndarrays()
    values += context.node_config["number"] + 1
    content = {"arrays": ArrayRecord([values]), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)


@server.main()
def main(grid, context):
    config, times = context.run_config, []
    clients = config["clients"]
    while len(list(grid.get_node_ids())) < clients:
        time.sleep(0.2)
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=clients, min_available_nodes=clients)
    result = strategy.start(
        grid,
        ArrayRecord([np.zeros(config["parameters"], np.float32)]),
        config["rounds"],
        evaluate_fn=lambda *_: times.append(time.time()),  # Before round 1, and after each.
    )
    (values,) = result.arrays.to_numpy_ndarrays()
    record = {"times": times, "range": [float(values.min()), float(values.max())]}
    Path(config["out"]).write_text(json.dumps(record))
