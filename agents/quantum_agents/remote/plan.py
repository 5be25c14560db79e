"""Pure functions from what the server wants, and what the hypervisor shows, to what follows."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from quantum.model import Segment
from quantum.model.filters import locked_to
from quantum.model.hoststate import HostNetwork, HostPort, HostState, PortReport, Stray
from quantum.vif import Nic

MAX_STRAYS = 100  # The server keeps no more for a host.
_QUANTUM_PREFIX = "fa:16:3e:"  # Of the MACs that the server chooses.
_NOT_LOCKED = "The NIC's locking mode is not yet as the port needs. See the agent's problems."


class Link(NamedTuple):
    """Where frames go."""

    physical_network: str | None
    vlan: int | None

    @classmethod
    def of_segment(cls, segment: Segment) -> "Link":
        return cls(segment.physical_network, segment.segmentation_id)

    @classmethod
    def of_nic(cls, nic: Nic) -> "Link":
        return cls(nic.physical_network, nic.vlan)

    def __str__(self) -> str:
        tag = "no VLAN" if self.vlan is None else f"VLAN {self.vlan}"
        return f"{tag} on {self.physical_network or 'no physical network that Quantum knows'}"


class Cable(NamedTuple):
    """Names a NIC for as long as it lasts. A device's name may change with its neighbours."""

    instance: str
    mac_address: str

    @classmethod
    def of(cls, nic: Nic) -> "Cable":
        return cls(nic.instance, nic.mac_address)


class Plan(NamedTuple):
    ports: list[PortReport]
    strays: list[Stray]
    pull: list[Nic]
    put_back: list[Nic]
    lock: dict[Nic, tuple[str, ...] | None]


class _Bound(NamedTuple):
    host: str
    port: HostPort
    network: HostNetwork


def plan(
    states: Mapping[str, HostState],
    nics: Mapping[str, Sequence[Nic]],
    *,
    unready: Mapping[tuple[str, str], str],
    pulled: Collection[Cable],
    first_seen: Mapping[Cable, float],
    can_lock: bool = False,
) -> dict[str, Plan]:
    """A plan for each host whose state and NICs are both known, and none for the others.

    `unready` says why a network is not on a host, by the host's name and the network's id.
    `pulled` are the cables that this agent took out.
    """
    bound: dict[tuple[str, Link], _Bound] = {}
    for host, state in states.items():
        for port in state.ports.values():
            network = state.networks[port.segment_id]
            key = port.mac_address, Link.of_segment(network.segment)
            if port.active or key not in bound:
                bound[key] = _Bound(host, port, network)

    plans = {}
    for host in filter(states.__contains__, nics):
        state, here = states[host], Plan([], [], [], [], {})
        macs = {port.mac_address for port in state.ports.values()}
        by_mac, unknown = defaultdict(list), []
        for nic in nics[host]:
            by_mac[nic.mac_address].append(nic)
            # The port may be another host's: a guest can move while its cable is out.
            owner = bound.get((nic.mac_address, Link.of_nic(nic)))
            if owner and _disabled(owner.port, owner.network):
                if nic.live:  # If it is not, someone else may have pulled it.
                    here.pull.append(nic)
            elif owner and Cable.of(nic) in pulled:
                here.put_back.append(nic)
            if can_lock and owner and nic.locked_to != (wanted := locked_to(owner.port)):
                here.lock[nic] = wanted
            if nic.live and nic.physical_network and nic.mac_address not in macs:
                unknown.append((_stray(nic, owner, nics), first_seen.get(Cable.of(nic), 0)))
        for port in state.ports.values():
            network, why = state.networks[port.segment_id], unready.get((host, port.segment_id), "")
            alike = by_mac[port.mac_address]
            report = _report(host, port, network, alike, why)
            if report.ready and not here.lock.keys().isdisjoint(alike):
                report = replace(report, wired=False, ready=False, reason=_NOT_LOCKED)
            here.ports.append(report)
        unknown.sort(key=lambda each: _rank(*each))
        here.strays.extend(stray for stray, _ in unknown[:MAX_STRAYS])
        plans[host] = here
    return plans


def _disabled(port: HostPort, network: HostNetwork) -> str:
    if port.admin_state_up and network.admin_state_up:
        return ""
    what = "network" if port.admin_state_up else "port"
    return f"The {what} has admin_state_up false. Set it to true."


def _report(
    host: str, port: HostPort, network: HostNetwork, alike: Sequence[Nic], unready: str
) -> PortReport:
    disabled = _disabled(port, network)
    fault = _fault(host, port.mac_address, Link.of_segment(network.segment), alike)
    reason = disabled or (fault and (unready or fault))
    return PortReport(
        port_id=port.id,
        binding_id=port.binding_id,
        wired=not reason,
        reason=reason,
        ready=not reason or not (disabled or unready),
    )


def _fault(host: str, mac: str, wanted: Link, alike: Sequence[Nic]) -> str:
    placed = [nic for nic in alike if Link.of_nic(nic) == wanted]
    live = [nic for nic in placed if nic.live]
    if len(live) > 1:
        guests = ", ".join(sorted(nic.instance for nic in live))
        return f"{len(live)} NICs have the MAC {mac}, in the guests {guests}. Keep one."
    if live:
        return ""
    if placed:
        return (
            f"Guest {placed[0].instance} is not running, or its NIC is disconnected. "
            "Start the guest, or connect the NIC."
        )
    if alike:
        return (
            f"The NIC of guest {alike[0].instance} has {Link.of_nic(alike[0])}, but the port's "
            f"network has {wanted}. Move the NIC to that network."
        )
    return f"No guest on host {host} has a NIC with the MAC {mac}. Plug one."


def _stray(nic: Nic, owner: _Bound | None, nics: Mapping[str, Sequence[Nic]]) -> Stray:
    left = owner.host if owner and _is_gone(nic, nics.get(owner.host)) else ""
    why = f"its port is bound to host {owner.host}" if owner else "no port here has its MAC"
    return Stray(
        device=nic.device,
        mac_address=nic.mac_address,
        reason=f"Guest {nic.instance} has it, with {Link.of_nic(nic)}, but {why}.",
        moved_from=left,
    )


def _is_gone(nic: Nic, there: Sequence[Nic] | None) -> bool:
    """A host that could not be read may still have it."""
    return there is not None and not any(
        other.mac_address == nic.mac_address and Link.of_nic(other) == Link.of_nic(nic)
        for other in there
    )


def _rank(stray: Stray, first_seen: float) -> tuple[bool, bool, float, str]:
    """A host may have hundreds of unrelated guests, so the likeliest to have a port go first."""
    foreign = not stray.mac_address.startswith(_QUANTUM_PREFIX)
    return not stray.moved_from, foreign, -first_seen, stray.mac_address
