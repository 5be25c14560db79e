"""Tries each kind of device that the agent makes, in a network namespace that then vanishes."""

import errno
from collections.abc import Collection, Iterator
from typing import Any

from quantum.model.hoststate import HostNetwork
from quantum_agents import spaces
from quantum_agents.findings import Finding, judged
from quantum_agents.switch import Switch
from quantum_agents.switches.links import LinkError, Links
from quantum_agents.switches.linuxbridge.bridges import NO_VLANS
from quantum_agents.switches.tunnels import NO_VXLAN, PORT


def examine(switch: Switch, networks: Collection[HostNetwork]) -> Iterator[Finding]:
    kinds = [*switch.devices, *(["vxlan"] if switch.tunnel_address else [])]
    try:
        with spaces.nameless():
            links = Links()
            links.open()
            faults = {kind: _try(links, kind) for kind in kinds}
    except OSError as error:
        yield Finding(
            "kernel",
            "failed",
            f"Cannot make a network namespace, as DHCP and gateways must: {error.strerror}. "
            "In a container, give it privileges.",
        )
        return
    types = {network.segment.network_type for network in networks}
    # Until a host has networks, one with uplinks and no tunnels is taken to be meant for VLANs.
    tagged = "vlan" in types if types else bool(switch.uplinks) and not switch.tunnel_address
    if not tagged and faults.get("vlan"):
        yield Finding("kernel", "warning", faults.pop("vlan"))
    yield from judged("kernel", faults.values(), f"It has namespaces, {', '.join(faults)}.")


def _try(links: Links, kind: str) -> str:
    """Why the kernel makes no such device. A VLAN device needs the veth that came before it."""
    parent = links.by_name.get("veth")
    attributes: dict[str, dict[str, Any]] = {
        "veth": {"peer": "peer"},
        "vlan": {"link": parent.index if parent else 0, "vlan_id": 2},
        "vxlan": {"vxlan_id": 2, "vxlan_port": PORT},
    }
    try:
        links.add(kind, kind, **attributes.get(kind, {}))
    except LinkError as error:
        if error.code != errno.EOPNOTSUPP:
            return str(error)
        plain = f"This kernel has no {kind} devices. Run `modprobe {kind}`."
        return {"vlan": NO_VLANS, "vxlan": NO_VXLAN}.get(kind, plain)
    return ""
