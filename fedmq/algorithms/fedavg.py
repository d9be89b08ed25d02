"""FedAvg.

McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", 2017.
Each sampled client trains the global model on its own data. The next global model is the mean of
theirs, weighted by their sample counts.
"""

from typing import ClassVar

from fedmq.algorithms import Algorithm, Device, Fleet, Offer, average
from fedmq.learning.payloads import Payload


class FedAvg(Algorithm):
    family: ClassVar[str] = "baseline"
    sends: ClassVar[str] = "its weights"

    async def step(self, state: Payload, fleet: Fleet) -> Payload:
        offer = Offer(shared=state, expect=state, base=state)
        replies = await fleet.gather(dict.fromkeys(fleet.sample(), offer))
        return await fleet.compute(average, replies)

    async def train(self, payload: Payload, device: Device) -> Payload:
        model = device.task.model(payload["weights"])
        await device.fit(model)
        return {"weights": device.task.weights(model)}
