"""Writes NICs in the forms that guests read. Only ids, addresses and checked domains go in."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from ipaddress import ip_interface, ip_network
from typing import Any

import yaml

from quantum.core.metadata.nics import Assignment, Nic, Route

_NOBODY = {4: "0.0.0.0", 6: "::"}
_IFUPDOWN_METHODS = {
    "static": "static",
    "dhcp": "dhcp",
    "slaac": "auto",
    "dhcpv6-stateless": "auto",
    "dhcpv6-stateful": "dhcp",
}


def interfaces(nics: Sequence[Nic]) -> str:
    lines = ["auto lo", "iface lo inet loopback"]
    for nic in nics:
        lines += ["", f"# Port {nic.port_id}, MAC {nic.mac_address}", f"auto {nic.name}"]
        stanzas = [[*_stanza(nic, each)] for each in nic.assignments]
        stanzas = stanzas or [[f"iface {nic.name} inet manual"]]
        # ifupdown takes `mtu` with some methods only.
        stanzas[0].append(f"pre-up ip link set dev {nic.name} mtu {nic.mtu}")
        if nic.nameservers:
            stanzas[0].append(f"dns-nameservers {' '.join(nic.nameservers)}")
        if nic.assignments:
            stanzas[0].append(f"dns-search {nic.domain}")
        lines += ["\n    ".join(stanza) for stanza in stanzas]
    return "\n".join([*lines, ""])


def _stanza(nic: Nic, each: Assignment) -> Iterator[str]:
    family = "inet" if each.version == 4 else "inet6"
    yield f"iface {nic.name} {family} {_IFUPDOWN_METHODS[each.method]}"
    gateway = None
    if each.method == "static":
        yield f"address {each.address}"
        if gateway := next((r for r in each.routes if r.is_default and r.nexthop), None):
            yield f"gateway {gateway.nexthop}"
        if each.version == 6:
            yield "dad-attempts 0"  # No other port has the address.
            if not _hears_routers(nic):
                yield from ("accept_ra 0", "autoconf 0")
            else:
                yield from ("accept_ra 2", "autoconf 1")
    elif each.method == "dhcpv6-stateless":
        yield "dhcp 1"
    if nic.metric and (gateway or each.method == "dhcp"):
        yield f"metric {nic.metric}"
    for route in each.routes:
        if route is not gateway:
            via = f" via {route.nexthop}" if route.nexthop else ""
            rest = f" metric {nic.metric}" * bool(nic.metric) + " onlink" * route.off_subnet
            way = f"{route.destination}{via} dev {nic.name}{rest}"
            yield f"up ip -{each.version} route replace {way}"


def netplan(nics: Sequence[Nic]) -> str:
    return _yaml({"version": 2, "ethernets": {nic.name: _ethernet(nic) for nic in nics}})


def _ethernet(nic: Nic) -> dict[str, Any]:
    found: dict[str, Any] = {
        "match": {"macaddress": nic.mac_address},
        "set-name": nic.name,
        "mtu": nic.mtu,
        "dhcp4": "dhcp" in nic.methods,
        "dhcp6": bool({"dhcpv6-stateful", "dhcpv6-stateless"} & nic.methods),
        "accept-ra": _hears_routers(nic),
    }
    for key in ("dhcp4", "dhcp6") if nic.metric else ():
        found[f"{key}-overrides"] = {"route-metric": nic.metric} if found[key] else None
    found["addresses"] = [each.address for each in nic.assignments if each.address]
    found["routes"] = [
        _given(
            {
                "to": route.destination,
                "via": route.nexthop,
                "scope": None if route.nexthop else "link",
                "on-link": route.off_subnet or None,
                "metric": nic.metric,
            }
        )
        for each in nic.assignments
        for route in each.routes
    ]
    if nic.assignments:
        found["nameservers"] = _given({"addresses": nic.nameservers, "search": [nic.domain]})
    return _given(found)


def cloud_init(nics: Sequence[Nic]) -> str:
    """Version 1 suits the most systems. Only version 2 can rank a NIC that uses DHCP."""
    if any(nic.metric and "dhcp" in nic.methods for nic in nics):
        return _yaml({"version": 2, "ethernets": {nic.name: _portable(nic) for nic in nics}})
    config = [
        {
            "type": "physical",
            "name": nic.name,
            "mac_address": nic.mac_address,
            "mtu": nic.mtu,
            "accept-ra": _hears_routers(nic),
            "subnets": [_subnet(nic, each) for each in nic.assignments] or [{"type": "manual"}],
        }
        for nic in nics
    ]
    return _yaml({"version": 1, "config": config})


def _portable(nic: Nic) -> dict[str, Any]:
    """Version 2 is the part of netplan's format that cloud-init can turn into others."""
    found = _ethernet(nic)
    del found["accept-ra"]
    found["routes"] = [
        {"to": route.destination, "via": route.nexthop, "metric": nic.metric}
        for each in nic.assignments
        for route in _stepwise(each)
    ]
    if not nic.nameservers:  # Older releases refuse a search domain alone.
        found["nameservers"] = None
    return _given(found)


def _subnet(nic: Nic, each: Assignment) -> dict[str, Any]:
    plain = {"static": "static" if each.version == 4 else "static6", "dhcp": "dhcp4"}
    routes = [
        _given({"network": route.destination, "gateway": route.nexthop, "metric": nic.metric})
        for route in _stepwise(each)
    ]
    kind = plain.get(each.method, f"ipv6_{each.method}")
    return _given({"type": kind, "address": each.address, "routes": routes, **_extras(nic, each)})


def network_data(nics: Sequence[Nic]) -> str:
    links = [
        {
            "id": nic.name,
            "type": "phy",
            "vif_id": nic.port_id,
            "ethernet_mac_address": nic.mac_address,
            "mtu": nic.mtu,
        }
        for nic in nics
    ]
    each_one = [_network(nic, each) for nic in nics for each in nic.assignments]
    networks = [{"id": f"network{number}", **each} for number, each in enumerate(each_one)]
    best_first = sorted(nics, key=lambda nic: nic.metric or 0)
    services = _services([name for nic in best_first for name in nic.nameservers])
    return json.dumps({"links": links, "networks": networks, "services": services}, indent=2) + "\n"


def _network(nic: Nic, each: Assignment) -> dict[str, Any]:
    kind = f"ipv{each.version}" + ("" if each.method == "static" else f"_{each.method}")
    found: dict[str, Any] = {"type": kind, "link": nic.name, "network_id": nic.network_id}
    if each.address:
        address = ip_interface(each.address)
        found |= {"ip_address": str(address.ip), "netmask": str(address.netmask)}
    routes = [
        _given(
            {
                "network": str((to := ip_network(route.destination)).network_address),
                "netmask": str(to.netmask),
                "gateway": route.nexthop,
                "metric": nic.metric,
            }
        )
        for route in _stepwise(each)
    ]
    found |= {"routes": routes} if each.address or routes else {}
    return found | _given({"services": _services(each.nameservers), **_extras(nic, each)})


def _services(nameservers: Sequence[str]) -> list[dict[str, str]]:
    return [{"type": "dns", "address": address} for address in dict.fromkeys(nameservers)]


def _extras(nic: Nic, each: Assignment) -> dict[str, Any]:
    """What cloud-init reads under the same names in its own format and in OpenStack's."""
    if each is not min(nic.assignments, key=lambda one: not one.address):  # Once for each NIC.
        return {}
    return {"dns_nameservers": nic.nameservers, "dns_search": [nic.domain]}


def _stepwise(each: Assignment) -> list[Route]:
    """For formats with no "on link": a route to each next hop outside the subnet comes first."""
    outside = (route.nexthop for route in each.routes if route.nexthop and route.off_subnet)
    direct = {str(ip_network(nexthop)): None for nexthop in outside}
    direct |= {route.destination: None for route in each.routes if not route.nexthop}
    rest = [route for route in each.routes if route.destination not in direct]
    return [*(Route(destination, _NOBODY[each.version]) for destination in direct), *rest]


def _hears_routers(nic: Nic) -> bool:
    return bool(nic.methods - {"static", "dhcp"})


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value or value is False}


def _yaml(network: Mapping[str, Any]) -> str:
    return yaml.safe_dump({"network": network}, sort_keys=False)


FORMATS: Mapping[str, Callable[[Sequence[Nic]], str]] = {
    "interfaces": interfaces,
    "netplan": netplan,
    "cloud-init": cloud_init,
    "network-data": network_data,
}
