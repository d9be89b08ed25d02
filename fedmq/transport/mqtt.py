"""The bus over a real broker, on aiomqtt.

Everything travels at QoS 0. With clean sessions QoS 1 adds no delivery that TCP does not give,
a broker drops either kind when a queue is full, and the protocol repeats what matters anyway.
"""

import asyncio
import logging
import math
import secrets
import socket
import ssl
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

import aiomqtt

from fedmq.concurrency import cancel
from fedmq.transport.address import Address
from fedmq.transport.bus import Bus, ConnectionLost, Listener

KEEPALIVE_SECONDS = 30
_CONNECT_SECONDS = 10
_FLUSH_SECONDS = 2
# aiomqtt walks all its pending calls on each new one, so a long queue has to wait outside it.
_PENDING_CALLS = 64

# What aiomqtt and paho log about a lost connection, the listener says better.
_library_log = logging.getLogger("fedmq.mqtt")
_library_log.setLevel(logging.CRITICAL)


class MqttBus(Bus):
    def __init__(self, address: Address) -> None:
        super().__init__(str(address))
        self._broker = address
        # Unique, so that twins do not evict each other; kept across connections, so that the
        # broker fires an old connection's will before the new one speaks.
        self._client_id = f"fedmq-{secrets.token_hex(8)}"
        self._client: aiomqtt.Client | None = None
        self._calls: set[asyncio.Task[Any]] = set()

    def publish(self, topic: str, payload: bytes, *, retain: bool = False) -> None:
        if self._client:
            self._call(self._client.publish(topic, payload, retain=retain, timeout=math.inf))

    def _subscribe(self, filters: tuple[str, ...]) -> None:
        if self._client and filters:
            self._call(self._client.subscribe([(name, 0) for name in filters], timeout=math.inf))

    def _unsubscribe(self, filters: tuple[str, ...]) -> None:
        if self._client:
            self._call(self._client.unsubscribe(list(filters), timeout=math.inf))

    def _call(self, call: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(call)
        self._calls.add(task)
        task.add_done_callback(self._called)

    def _called(self, task: asyncio.Task[Any]) -> None:
        self._calls.discard(task)
        if not task.cancelled():
            # A call fails when the connection has, and `_stay_connected` reports that.
            with suppress(aiomqtt.MqttError):
                task.result()

    async def _stay_connected(self, listener: Listener) -> NoReturn:
        try:
            async with self._new_client(listener) as client:
                await self._serve(client, listener)
        except (aiomqtt.MqttError, OSError) as error:
            reason = _explain(error)
        else:
            reason = "the connection was closed"
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError  # Failing to disconnect must not undo a cancellation.
        raise ConnectionLost(reason)

    async def _serve(self, client: aiomqtt.Client, listener: Listener) -> None:
        if (task := asyncio.current_task()) and task.cancelling():
            return  # Python 3.11's wait_for drops a cancellation that meets the CONNACK.
        self._client = client
        client.timeout = _FLUSH_SECONDS
        try:
            self._subscribe(tuple(self._filters))
            listener.connected()
            await anext(client.messages)  # Nothing is ever queued: this ends with the connection.
        except asyncio.CancelledError:
            if self._calls:
                await asyncio.wait(self._calls, timeout=_FLUSH_SECONDS)
            raise
        finally:
            self._client = None
            await cancel(self._calls)

    def _new_client(self, listener: Listener) -> aiomqtt.Client:
        """A client serves one connection: a reused one can report success after a refusal."""
        topic, payload = listener.will()
        return aiomqtt.Client(
            self._broker.host,
            self._broker.port,
            username=self._broker.username,
            password=self._broker.password,
            tls_context=ssl.create_default_context() if self._broker.tls else None,
            identifier=self._client_id,
            clean_session=True,
            will=aiomqtt.Will(topic, payload, retain=True),
            keepalive=KEEPALIVE_SECONDS,
            timeout=_CONNECT_SECONDS,
            max_concurrent_outgoing_calls=_PENDING_CALLS,
            queue_type=_handing_to(listener.received),
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
            logger=_library_log,
        )


def _handing_to(receive: Callable[[str, bytes], None]) -> type[asyncio.Queue[aiomqtt.Message]]:
    """A queue that holds nothing, so that a slow reader slows the socket and memory stays flat."""

    class Handover(asyncio.Queue[aiomqtt.Message]):
        def put_nowait(self, item: aiomqtt.Message) -> None:
            receive(item.topic.value, item.payload)

    return Handover


def _explain(error: Exception) -> str:
    text = str(error)
    if "iteration" in text:
        return "the connection was lost"
    if "timed out" in text:
        return "it does not answer as an MQTT broker"
    return text.rpartition("] ")[2]
