"""What the agent knows of the things that a question names. Only its loop's thread may look."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from quantum.model import Host
from quantum.model.hoststate import HostNetwork, HostPort, HostState
from quantum.model.questions import GuestSeen, RouterSeen, Trouble
from quantum_agents import survey
from quantum_agents.dhcp import Dhcp
from quantum_agents.gateway import Gateways
from quantum_agents.gateway.attachments import Attachment, attachments
from quantum_agents.gateway.plans import EDGE, ROUTER
from quantum_agents.reconciler import Reconciler
from quantum_agents.switches.tunnels import OVERHEAD

_DEVICES = Path("/sys/class/net")


class Sources(NamedTuple):
    reconciler: Reconciler
    dhcp: Dhcp
    gateways: Gateways


class RouterLook(NamedTuple):
    seen: RouterSeen
    spaces: list[str]
    """The names of its namespaces. The last leads outside."""
    outer: Attachment | None


def guest(sources: Sources, port: HostPort) -> GuestSeen | None:
    """None if it is too soon to say."""
    reconciler = sources.reconciler
    placement, devices = reconciler.placement_of(port.id)
    if (dhcp_fault := sources.dhcp.verdict(port)) is None:
        return None
    for name, wiring in placement.wirings.items():
        if wiring.port_id == port.id:
            if (failure := reconciler.failure_of(name)) is None:
                return None
            return GuestSeen(
                device="" if failure else name,
                refusal=Trouble(failure) if failure else None,
                rewired=reconciler.has_rewired(port.id),
                carrier=_read(name, "carrier") == "1",
                dhcp_fault=dhcp_fault,
            )
    command: tuple[str, ...] = ()
    if len(devices) == 1 and port.id in placement.awaited:
        (device,) = devices
        if "another Open vSwitch bridge" in device.barred:
            command = ("ovs-vsctl", "del-port", device.name)
        elif device.barred.startswith("belongs to") or (
            device.segment_bridge and not device.barred
        ):
            command = ("ip", "link", "set", device.name, "nomaster")
    return GuestSeen(
        refusal=Trouble(placement.refusals[port.id], command),
        missing=port.id in placement.awaited and not devices,
        dhcp_fault=dhcp_fault,
    )


def router(sources: Sources, state: HostState, id: str) -> RouterLook | None:
    """None if it is too soon to say."""
    wanted = state.routers[id]
    if (report := sources.gateways.standing(wanted)) is None:
        return None
    outer = next(iter(attachments([wanted.gateway], state)), None)
    edge = [EDGE + outer.port.id] if outer and wanted.mode == "distributed" else []
    seen = RouterSeen(state=report.state, reason=report.reason, floating_ips=report.floating_ips)
    return RouterLook(seen, [ROUTER + id, *edge], outer)


def segment(host: Host, network: HostNetwork, fault: str) -> Trouble:
    """Of all that can be wrong with an uplink, a command mends only too small an MTU."""
    device, needed = host.uplinks.get(network.segment.physical_network or "", ""), network.mtu
    if network.segment.network_type == "vxlan" and (end := host.tunnel_address):
        needed += OVERHEAD[6 if ":" in end else 4]
        with suppress(OSError):
            for name, found in survey.survey().devices.items():
                if any(address.startswith(f"{end}/") for address in found.addresses):
                    device = name
    small = device and 0 < int(_read(device, "mtu") or 0) < needed
    return Trouble(fault, ("ip", "link", "set", device, "mtu", str(needed)) if small else ())


def bridges(host: Host, network: HostNetwork) -> Iterator[tuple[str, bool]]:
    """The Linux bridges that a segment's frames cross, and whether each calls the firewall."""
    uplink = host.uplinks.get(network.segment.physical_network or "", "")
    if network.host_bridge:
        uplink = network.host_bridge.name
    if host.bridge is None and network.segment.network_type != "flat":
        uplink = ""
    for name in filter(None, (network.segment.bridge, uplink)):
        if hooked := _read(name, "bridge/nf_call_iptables"):
            yield "qb*" if name == network.segment.bridge else name, hooked == "1"


def _read(device: str, name: str) -> str:
    with suppress(OSError):
        return (_DEVICES / device / name).read_text().strip()
    return ""
