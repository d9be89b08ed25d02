"""Broker URLs."""

import ipaddress
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from fedmq.errors import InputError

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}


@dataclass(frozen=True)
class Address:
    host: str = "localhost"
    port: int = 1883
    tls: bool = False
    username: str | None = None
    password: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str) -> "Address":
        """Read `mqtt://[USER:PASSWORD@]HOST[:PORT]`, the same with `mqtts`, or `HOST[:PORT]`."""
        try:
            parts = urlsplit(url.strip() if "://" in url else f"mqtt://{url.strip()}")
            port = _DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port
            host = (parts.hostname or "").encode("idna").decode()
            if parts.scheme not in _DEFAULT_PORTS or parts.path.strip("/") or not (host and port):
                raise ValueError
        except (ValueError, KeyError):
            shown = url.rpartition("@")[2]
            raise InputError(
                f"The broker {shown!r} is not of the form mqtt://HOST:PORT or mqtts://HOST:PORT."
            ) from None
        username, password = (part and unquote(part) for part in (parts.username, parts.password))
        return cls(host, port, parts.scheme == "mqtts", username, password)

    @property
    def loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        """The URL without credentials, fit to be shown and saved."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'mqtts' if self.tls else 'mqtt'}://{host}:{self.port}"
