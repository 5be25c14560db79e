"""What a request has added to each project, and taken from it. `quantum.core.quotas` settles it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import IPv6Address

from quantum.model import FloatingIp, Network, Port, Router, Subnet
from quantum.model.resources import Owned
from quantum.model.security import SecurityGroup, SecurityGroupRule

Counts = Counter[tuple[str, str]]

_KINDS: dict[type[Owned], str] = {
    Network: "network",
    Subnet: "subnet",
    Port: "port",
    Router: "router",
    FloatingIp: "floatingip",
    SecurityGroup: "security_group",
    SecurityGroupRule: "security_group_rule",
}


class Tally:
    def __init__(self) -> None:
        self.asked: Counts = Counter()
        """By project and kind."""
        self.given: Counts = Counter()
        """Likewise, what the server made for itself. It is counted, but never refused."""
        self.addresses: Counts = Counter()
        """By project and network."""
        self.owners: dict[str, str] = {}
        """The project of each network that the request has read anyway."""
        self._excused = False

    def add(self, project_id: str, kind: str, by: int) -> None:
        (self.given if self._excused else self.asked)[project_id, kind] += by

    def note(self, old: Owned | None, new: Owned | None) -> None:
        for record, by in ((old, -1), (new, 1)):
            if record is None or not record.project_id:  # Ports on the outside are no project's.
                continue
            if isinstance(record, Network):
                self.owners[record.id] = record.project_id
            if isinstance(record, Port):
                self.addresses[record.project_id, record.network_id] += by * _addresses(record)
            if old and new:
                continue
            if isinstance(record, Port) and record.device_owner.startswith("network:"):
                self.given[record.project_id, "port"] += by
            else:
                self.add(record.project_id, _KINDS[type(record)], by)

    @contextmanager
    def excused(self) -> Iterator[None]:
        """What is made meanwhile is the server's own doing."""
        before, self._excused = self._excused, True
        try:
            yield
        finally:
            self._excused = before


def _addresses(port: Port) -> int:
    """One of each IP version is one, and so is a promise. One made from a MAC is from no pool."""
    if not port.fixed_ips:
        return int(port.ip_allocation == "deferred")
    ipv6 = [IPv6Address(fixed.ip_address) for fixed in port.fixed_ips if ":" in fixed.ip_address]
    pooled = sum(address.packed[11:13] != b"\xff\xfe" for address in ipv6)
    return max(len(port.fixed_ips) - len(ipv6), pooled)
