"""Examines a host's ways to other hosts, which are the same on both switches."""

from collections.abc import Callable, Collection, Iterator, Mapping

from quantum.model.hoststate import HostNetwork
from quantum_agents.findings import Finding, judged
from quantum_agents.switches.links import Link
from quantum_agents.switches.local import Local
from quantum_agents.switches.tunnels import Tunnels


def examine_ways(
    local: Local,
    tunnels: Tunnels,
    networks: Collection[HostNetwork],
    objections: Mapping[str, str],
    unfit_for_flat: Callable[[Link], str] = lambda link: "",
) -> Iterator[Finding]:
    refusals, faults = local.judge_uplinks(objections)
    faults = [*refusals.values(), *faults, *tunnels.problems()]
    ways = [f"{name}:{device}" for name, device in local.uplinks.items()]
    ways += [f"tunnels at {tunnels.address}"] if tunnels.address else []
    if ways:
        yield from judged("uplinks", faults, ", ".join(ways))
    else:
        lack = (
            "There is none, so guests reach no other host. Set [agent] uplinks or tunnel_address."
        )
        yield Finding("uplinks", "warning", lack)
    for name, device in local.uplinks.items():
        if name not in refusals and not local.links.by_name[device].up:
            unknown = (
                f"{device} is down, which hides whether it has a carrier. The agent raises it."
            )
            yield Finding("uplinks", "not checked", unknown)
    if not networks:
        yield Finding("networks", "not checked", "None is known to be on this host.")
        return
    host_vlans, found = local.host_vlans(), []
    for network in networks:
        kind = network.segment.network_type
        if kind == "vxlan":
            fault = tunnels.fault(network)
        else:
            way, fault = local.trunk(network, refusals, host_vlans)
            if way and kind == "flat" and way.kind != "bridge":
                fault = unfit_for_flat(way) or fault
        if fault and fault not in faults:
            found.append(f"Network {network.network_id}: {fault}")
    if found or not faults:
        yield from judged("networks", found, f"It can carry its {len(networks)}.")
    else:
        yield Finding("networks", "not checked", "Mend the uplinks first.")
