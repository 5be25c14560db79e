"""Works out a port's filter from what its host is told. Nothing here does I/O."""

from collections.abc import Iterator
from ipaddress import ip_network

from quantum.model.filters import TCP, UDP, PortFilter, Rule, sources
from quantum.model.hoststate import HostNetwork, HostPort

_DNS_PORT, _METADATA_PORT = 53, 80


def filter_of(port: HostPort, network: HostNetwork) -> PortFilter | None:
    if not port.port_security_enabled:
        return None
    return PortFilter(
        mac_address=port.mac_address.lower(),
        sources=sources(port),
        groups=tuple(sorted(port.security_groups)),
        granted=tuple(_granted(network)),
    )


def _granted(network: HostNetwork) -> Iterator[Rule]:
    if network.metadata_address:
        yield _to("metadata", network.metadata_address, TCP, _METADATA_PORT)
    if dhcp := network.dhcp:
        servers = [fixed.ip_address for fixed in dhcp.fixed_ips]
        held = {fixed.subnet_id for fixed in dhcp.fixed_ips}
        if any(s.ip_version == 4 and s.enable_dhcp and s.id not in held for s in network.subnets):
            servers.append(dhcp.spare_address)
        for address in servers:
            yield from (_to("dns", address, protocol, _DNS_PORT) for protocol in (UDP, TCP))


def _to(name: str, address: str, protocol: int, port: int) -> Rule:
    prefix = ip_network(address)
    return Rule(
        id=name,
        direction="egress",
        ip_version=prefix.version,
        protocol=protocol,
        ports=(port, port),
        remote_prefix=str(prefix),
    )
