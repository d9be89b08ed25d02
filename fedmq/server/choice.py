"""Which devices a run is limited to."""

from fnmatch import fnmatchcase

from fedmq.protocol.messages import DeviceStatus
from fedmq.settings import FleetSettings


def passed_over_by(settings: FleetSettings, name: str, status: DeviceStatus) -> str | None:
    """The first setting that leaves the device out. Within one, any entry lets it in."""
    if settings.only_names and not any(fnmatchcase(name, one) for one in settings.only_names):
        return "fleet.only_names"
    if settings.only_links and status.link not in settings.only_links:
        return "fleet.only_links"
    if settings.only_labels and set(settings.only_labels).isdisjoint(status.labels):
        return "fleet.only_labels"
    return None
