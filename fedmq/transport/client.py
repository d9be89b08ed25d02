"""An aiomqtt client for one connection. All use of aiomqtt's and paho's private names is here."""

import errno
import socket
import sys
from contextlib import suppress
from typing import Any

import aiomqtt

_DIAL_SECONDS = 5
_DIAL_THROUGH_INTERFACE_SECONDS = 3
# The kernel does not move a bound connection off a dead link, and the keepalive takes a minute.
_UNACKNOWLEDGED_MILLISECONDS = 10_000


class Unanswered(aiomqtt.MqttError):
    """The other end closed the connection without accepting or refusing it."""


class Client(aiomqtt.Client):
    def __init__(self, host: str, port: int, interface: str | None, **options: Any) -> None:
        super().__init__(host, port, **options)
        self.interface = interface
        """Becomes None if the broker is out of reach through it."""
        self.interface_problem: str | None = None
        self.local_address: tuple[str, int] | None = None
        self.peer_host = ""
        # An interface has to be chosen before connecting, for which paho has no hook.
        self._client._create_socket_connection = self._dial  # type: ignore[method-assign]

    def close(self) -> None:
        """Free the socket, which aiomqtt leaves open after a timeout."""
        self._client._sock_close()

    def send(self, topic: str, payload: bytes, retain: bool) -> None:
        """Queue a message at QoS 0, without the task and the event that `publish` spends on it."""
        self._client.publish(topic, payload, retain=retain)

    @property
    def sending(self) -> bool:
        return self._client.want_write()

    def _dial(self) -> socket.socket:
        target, connection = (self._hostname, self._port), None
        if self.interface:
            try:
                connection = _dial_through(self.interface, target)
            except OSError as error:
                self.interface, self.interface_problem = None, error.strerror or str(error)
        connection = connection or socket.create_connection(target, _DIAL_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.local_address = connection.getsockname()[:2]
        self.peer_host = connection.getpeername()[0]
        return connection

    def _on_disconnect(self, *arguments: Any, **options: Any) -> None:
        if not self._connected.done():  # aiomqtt would wait out its timeout.
            self._connected.set_exception(Unanswered())
            self._connected.exception()  # Nobody may be waiting any more.
        elif not self._connected.cancelled():
            super()._on_disconnect(*arguments, **options)


def _dial_through(interface: str, target: tuple[str, int]) -> socket.socket:
    failure = OSError(errno.ENOTSUP, "only Linux can choose an interface")
    if sys.platform == "linux":
        socket.if_nametoindex(interface)
        for family, kind, _, _, address in socket.getaddrinfo(*target, type=socket.SOCK_STREAM):
            with socket.socket(family, kind) as attempt:
                attempt.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
                with suppress(OSError):
                    limit = _UNACKNOWLEDGED_MILLISECONDS
                    attempt.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit)
                attempt.settimeout(_DIAL_THROUGH_INTERFACE_SECONDS)
                try:
                    attempt.connect(address)
                except OSError as error:
                    failure = error
                else:
                    return attempt.dup()
    raise failure
