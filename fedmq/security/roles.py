"""Who connects to a broker, and which topics each may read and write."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from fedmq.protocol.topics import FROM_DEVICE, TO_DEVICE, Lane, Topics


class Role(StrEnum):
    """Each is named after its command, and has credentials of its own so as to evict no other."""

    DEVICE = "device"
    SERVER = "server"
    TOP = "top"
    RECORD = "record"
    DEVICES = "devices"
    DOCTOR = "doctor"
    UPDATE = "update"


OPERATORS = tuple(role for role in Role if role is not Role.DEVICE)
"""The roles that a fleet has one of. Their names are also their user names."""


class Rights(NamedTuple):
    read: list[str]
    write: list[str]


def rights(role: Role, topics: Topics, device: str = "+") -> Rights:
    def lanes(*names: Lane) -> list[str]:
        return [topics.device(device, name) for name in names]

    model = topics.manifest("#")
    fleet = [topics.server, *lanes(Lane.STATUS, Lane.TELEMETRY)]
    match role:
        case Role.DEVICE:
            own = lanes(Lane.STATUS, *TO_DEVICE, Lane.COMMANDS, Lane.DEVICE_PROBE)
            return Rights(
                [topics.server, model, *own], lanes(*FROM_DEVICE, Lane.RESULTS, Lane.DEVICE_PROBE)
            )
        case Role.SERVER:
            own = [topics.server, topics.probe, model]
            return Rights(
                own + lanes(*FROM_DEVICE, Lane.RESULTS), own + lanes(*TO_DEVICE, Lane.COMMANDS)
            )
        case Role.TOP | Role.RECORD:
            return Rights([f"{topics.prefix}/#"], [])
        case Role.DEVICES:
            return Rights(fleet, [])
        case Role.DOCTOR | Role.UPDATE:
            return Rights(fleet + lanes(Lane.RESULTS), lanes(Lane.COMMANDS))


def probe_user(device: str) -> str:
    """The second user of a device, for checks beside its agent. No device can have this name."""
    return f"{device}@probe"


def enrolled_acl(topics: Topics, devices: Iterable[str]) -> str:
    """A Mosquitto ACL that names each user. It also hides what a removed one left retained."""
    lines = ["# Written anew by each `fedmq broker add-device` and `revoke`."]
    for role in OPERATORS:
        lines += _user(role, rights(role, topics))
    for name in devices:
        probe = topics.device(name, Lane.DEVICE_PROBE)
        lines += _user(name, rights(Role.DEVICE, topics, name))
        lines += _user(probe_user(name), Rights([topics.server, probe], [probe]))
    return "\n".join(lines) + "\n"


def pattern_acl(topics: Topics) -> str:
    """A Mosquitto ACL in which any user but the operators is the device of that name."""
    lines = ["# Patterns apply to every user; `deny` takes them from those that are no devices."]
    lines += _entries("pattern", rights(Role.DEVICE, topics, "%u"))
    for role in OPERATORS:
        lines += _user(role, rights(role, topics))
        lines.append(f"topic deny {topics.prefix}/devices/{role}/#")
        if role in (Role.DEVICES, Role.DOCTOR, Role.UPDATE):
            lines.append(f"topic deny {topics.manifest('#')}")
    return "\n".join(lines) + "\n"


def _user(name: str, granted: Rights) -> list[str]:
    return ["", f"user {name}", *_entries("topic", granted)]


def _entries(keyword: str, granted: Rights) -> list[str]:
    return [
        f"{keyword} {'read' * (topic in granted.read)}{'write' * (topic in granted.write)} {topic}"
        for topic in dict.fromkeys(granted.read + granted.write)
    ]
