"""Adaptive split learning: a cut for each device."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from fedmq.algorithms import Device, Fleet
from fedmq.algorithms.splitting import Split, joined_average
from fedmq.learning.payloads import Payload


class AdaptiveSplit(Split):
    model_variants: ClassVar[Mapping[str, str]] = {}

    async def step(self, state: Payload, fleet: Fleet) -> Payload:
        offer = await fleet.compute(self.split_offer, fleet.task, state["weights"], self.cut)
        offer = replace(offer, personal={"cut": self.cut})
        replies = await fleet.gather(dict.fromkeys(fleet.sample(), offer))
        return {"weights": await fleet.compute(joined_average, replies)}

    async def train(self, payload: Payload, device: Device) -> Payload:
        return {"weights": await self.fit(payload["weights"], payload["cut"], device)}
