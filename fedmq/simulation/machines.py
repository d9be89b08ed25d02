"""The time that a modelled device, and the modelled server, take over their work."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, TypeVar

from fedmq.algorithms import Reply
from fedmq.blobs import Blob
from fedmq.concurrency import now, wait_for
from fedmq.executors import Caller, Done, Work
from fedmq.seeds import derive_seed
from fedmq.server.observer import Round
from fedmq.settings import Settings
from fedmq.simulation.network import MemoryBus
from fedmq.simulation.profile import DeviceProfile, ServerProfile, Slowdown, Spell

T = TypeVar("T")

Charge = Callable[[int], Awaitable[None]]
"""Lets the time of so many samples pass."""
Performer = Callable[[Work, Charge, Caller], Awaitable[Done]]

MB = 1e6
_BYTES_PER_PARAMETER = 4


class Machine:
    """A device's worker: `perform` does the job, and this lets the modelled time pass."""

    def __init__(
        self,
        name: str,
        profile: DeviceProfile,
        settings: Settings,
        perform: Performer,
        slot: AbstractAsyncContextManager[Any],
    ) -> None:
        self._name = name
        self._profile = profile
        self._settings = settings
        self._perform = perform
        self._slot = slot
        self._rng = random.Random(derive_seed(settings.seed, "speed", name))
        self._started = self._trained = False
        self._slowdowns: list[float] = []
        self._pace_changed = asyncio.Event()

    async def run(self, work: Work, progress: Callable[[int], None], call: Caller) -> Done:
        profile, samples = self._profile, 0
        sent = sum(blob.size for key, blob in work.inputs.items() if key in ("shared", "personal"))
        each = profile.seconds_per_sample(self._settings.model, sent / _BYTES_PER_PARAMETER) or 0
        each *= self._rng.lognormvariate(-(profile.variation**2) / 2, profile.variation)
        each *= 1 if self._trained else profile.first_job_factor

        async def charge(more: int) -> None:
            nonlocal samples
            self._trained = True
            await self._spend(more * each)
            samples += more
            progress(samples)

        async with self._slot:
            progress(0)
            warm_up = 0 if self._started else profile.first_job_seconds
            self._started = True
            await self._spend(profile.seconds_per_job + warm_up)
            seconds = {"decode": await self._spend(profile.seconds_per_mb * sent / MB)}
            began = now()
            done = await self._perform(work, charge, call)
            if "call" in done.seconds:
                seconds["call"] = done.seconds["call"]
            seconds["train"] = now() - began - seconds.get("call", 0)
            seconds["encode"] = await self._spend(profile.seconds_per_mb * done.blob.size / MB)
        return replace(done, seconds=seconds)

    def rest(self) -> None:
        """There is no process to end."""

    def mishaps(self, bus: MemoryBus) -> list[Awaitable[None]]:
        """The profile's slowdowns and drop-outs, to run beside the agent."""
        return [
            *(self._slow_down(spell) for spell in self._profile.slowdowns),
            *(self._drop_out(spell, bus) for spell in self._profile.dropouts),
        ]

    async def _spend(self, seconds: float) -> float:
        """Work for what takes `seconds` at full pace. Returns how long it took."""
        began = now()
        if seconds and not self._profile.slowdowns:
            await asyncio.sleep(seconds)
        while seconds > 0 and self._profile.slowdowns:
            since, factor = now(), max(self._slowdowns, default=1)
            self._pace_changed.clear()
            if not await wait_for(self._pace_changed, seconds * factor):
                break
            seconds -= (now() - since) / factor
        return now() - began

    async def _slow_down(self, spell: Slowdown) -> None:
        async for _ in self._beginnings(spell):
            self._slowdowns.append(spell.factor)
            self._pace_changed.set()
            await asyncio.sleep(spell.seconds)
            self._slowdowns.remove(spell.factor)
            self._pace_changed.set()

    async def _drop_out(self, spell: Spell, bus: MemoryBus) -> None:
        async for _ in self._beginnings(spell):
            bus.outages += 1
            bus.sever()
            await asyncio.sleep(spell.seconds)
            bus.outages -= 1

    async def _beginnings(self, spell: Spell) -> AsyncIterator[None]:
        if spell.at is not None:
            await asyncio.sleep(spell.at)
            yield
        rng = random.Random(derive_seed(self._settings.seed, self._name, repr(spell)))
        while spell.every:
            await asyncio.sleep(rng.expovariate(1 / spell.every))
            yield


class ServerQueue:
    """One of the server's threads. What a call is given shows what kind of work it is."""

    def __init__(self, profile: ServerProfile) -> None:
        self._profile = profile
        self._turn = asyncio.Lock()
        self._reply_mb = 0.0

    async def run(self, function: Callable[..., T], /, *arguments: Any) -> T:
        async with self._turn:
            await asyncio.sleep(self._seconds(arguments))
            return self._call(function, arguments)

    def _call(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        return function(*arguments)

    def _seconds(self, arguments: tuple[Any, ...]) -> float:
        profile, replies = self._profile, 0
        for argument in arguments:
            if isinstance(argument, Blob):
                self._reply_mb = argument.size / MB
                return self._reply_mb * profile.check_seconds_per_mb
            if isinstance(argument, Round):
                return profile.evaluation_seconds if arguments[-1] else profile.chore_seconds
            items = argument if isinstance(argument, list | tuple) else [argument]
            replies += sum(isinstance(item, Reply) for item in items)
        if replies:
            return replies * self._reply_mb * profile.aggregate_seconds_per_mb
        return profile.chore_seconds
