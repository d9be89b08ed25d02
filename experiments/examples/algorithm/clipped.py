"""FedAvg in which no client can move the model further than `algorithm.bound` in a round."""

import torch

import fedmq


class Clipped(fedmq.Algorithm):
    bound: float = 5.0  # A field is a setting: --set algorithm.bound=1

    async def step(self, state, fleet):
        """On the server: one round."""
        offer = fedmq.Offer(shared=state, expect=state)
        replies = await fleet.gather(dict.fromkeys(fleet.sample(), offer))
        return await fleet.compute(self.combine, state["weights"], replies)

    def combine(self, weights, replies):
        mean = fedmq.Mean()
        for reply in replies:
            theirs = reply.load()["weights"]
            change = {name: (theirs[name] - weights[name]).float() for name in weights}
            length = torch.cat([values.flatten() for values in change.values()]).norm()
            scale = (self.bound / length).clamp(max=1)
            mean.add({name: scale * values for name, values in change.items()}, reply.samples)
        step = mean.result()
        return {"weights": {name: (w + step[name]).to(w.dtype) for name, w in weights.items()}}

    async def train(self, payload, device):
        """On a device: one client's job."""
        model = device.task.model(payload["weights"])
        await device.fit(model)
        return {"weights": device.task.weights(model)}
