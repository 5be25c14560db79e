"""The checks of gateways: Quantum's routers, other people's, and the way outside. No I/O."""

from collections.abc import Iterator

from quantum.core.routing import standing, translations
from quantum.core.why import hosts
from quantum.core.why.case import Case, Gateway, Guest, called, within
from quantum.core.why.evidence import Evidence
from quantum.core.why.findings import Finding, failed, openstack, passed, split, unchecked
from quantum.model import FloatingIp, Subnet
from quantum.model.questions import Neighbour, RouterProbe


def at(case: Case, guest: Guest, address: str | None) -> Gateway | None:
    """The router that has this address on the guest's subnet."""
    return next(
        (
            each
            for each in case.gateways
            if (i := each.on(guest.subnet)) and i.ip_address == address
        ),
        None,
    )


def places(gateway: Gateway, guest: Guest) -> list[str]:
    """The hosts that may be routing for a guest: one, but for a failover pair."""
    if gateway.router.distributed and guest.host in gateway.homes and guest.host == guest.witness:
        return [guest.host]
    central = [home for home in gateway.homes.values() if home.central]
    central.sort(key=lambda home: (home.lost, home.state != "active"))
    return [home.host for home in central[: 2 if gateway.router.ha else 1]] or [""]


def is_active(evidence: Evidence, gateway: Gateway, host: str) -> bool:
    seen = answer.routers.get(gateway.router.id) if (answer := evidence.of(host)) else None
    return bool(seen and seen.state == "active")


def running(case: Case, evidence: Evidence, gateway: Gateway, host: str) -> Finding:
    router, name = gateway.router, gateway.name
    if not router.admin_state_up:
        return failed(
            "router",
            f"{name} is disabled.",
            advice="Enable it.",
            fix=openstack("router", "set", "--enable", router.id),
            owner=router.project_id,
        )
    if not host:
        mend = split(standing.NO_NETWORK_HOST)[1]
        return failed("router", f"No host runs {name}.", advice=mend)
    answer = evidence.ask(host, RouterProbe(router.id))
    if silent := hosts.agent(case, evidence, host, "router", f"the host of {name}"):
        return silent
    if not (seen := answer.routers.get(router.id) if answer else None):
        return unchecked("router", f"{name} is still being set up.")
    if seen.state != "active":
        cause, mend = split(seen.reason or "It has not been elected.")
        inside = f"{name} does not work on {host}: {cause[:1].lower()}{cause[1:]}"
        return failed("router", f"{name} does not work on its host.", inside, advice=mend)
    if dropping := next((chain for chain in seen.chains if chain.drops), None):
        return hosts.firewall(host, dropping)
    return passed("router", f"{name} is running.", f"{name} ({router.mode}) is running on {host}.")


def foreign(case: Case, evidence: Evidence, guest: Guest, hop: str | None, to: str) -> Finding:
    """No router of Quantum's is at the guest's next hop. `to` is what lies beyond."""
    subnet = guest.subnet
    assert subnet
    if not hop:
        return failed(
            "route",
            f"Subnet {subnet.cidr} has no gateway, so {guest.name} has no route to {to}.",
            advice="Give the subnet a gateway_ip outside its pools, and then add it to a router.",
            owner=subnet.project_id,
        )
    probe = Neighbour(guest.segment.id, hop)
    answer = evidence.ask(guest.witness, probe)
    answers = answer.neighbours.get(probe.key) if answer else None
    if answers:
        return passed("gateway", f"A router that is not Quantum's answers at {hop}.")
    if answers is None:
        return unchecked("gateway", f"No router of Quantum's is at {hop}, and none was looked for.")
    own = hop == subnet.gateway_ip and within(hop, subnet.cidr) and not guest.network.external
    if not own or any(each.on(subnet) for each in case.gateways):
        return failed(
            "gateway",
            f"Nothing answers at {hop}, the gateway of {guest.name}.",
            advice="It is not Quantum's. See that it is up, and is on this network.",
            owner=subnet.project_id,
        )
    return failed(
        "interface",
        f"No router has an interface on subnet {subnet.cidr}, and nothing else answers at {hop}.",
        advice="Add the subnet to a router, unless one that is not Quantum's should be there.",
        fix=attach(case, subnet),
        owner=subnet.project_id,
    )


def attach(case: Case, subnet: Subnet) -> str:
    near = [each.router for each in case.gateways if each.router.project_id == subnet.project_id]
    own = case.target and case.target.port.project_id == subnet.project_id
    if id := near[0].id if near else case.spare_router_id if own or not case.target else "":
        return openstack("router", "add", "subnet", id, subnet.id)
    name = f"router-{subnet.id[:8]}"
    outward = ["--external-gateway", case.external_id] if case.external_id else []
    create = openstack("router", "create", *_project(case, subnet.project_id), *outward, name)
    return f"{create} && {openstack('router', 'add', 'subnet', name, subnet.id)}"


def no_external(case: Case, gateway: Gateway) -> Finding:
    router = gateway.router
    fix = openstack("router", "set", "--external-gateway", case.external_id, router.id)
    return failed(
        "external",
        f"{gateway.name} has no external gateway.",
        advice="Give it one, on an external network.",
        fix=fix if case.external_id else "",
        owner=router.project_id,
    )


def outer_address(case: Case, gateway: Gateway, host: str) -> tuple[str, Subnet] | None:
    subnets = {s.id: s for s in gateway.external_subnets if s.ip_version == case.version}
    held = gateway.outer_ports[host].fixed_ips if host in gateway.outer_ports else ()
    return next(
        ((f.ip_address, subnets[f.subnet_id]) for f in held if f.subnet_id in subnets), None
    )


def external(
    case: Case, evidence: Evidence, gateway: Gateway, host: str, remote: str
) -> Iterator[Finding]:
    """From a router's own port, as far towards `remote` as the external network's gateway."""
    network, home = gateway.external, gateway.homes.get(host)
    assert network
    name = f"external network {called(network)}"
    if not network.admin_state_up:
        fix = openstack("network", "set", "--enable", network.id)
        yield failed("external", f"The {name} is disabled.", advice="Enable it.", fix=fix)
        return
    if home is None:
        return
    if home.fault in ("no_address", "no_uplink"):
        cause, mend = split(standing.TROUBLES[home.fault])
        yield failed("external", cause, f"On {host}: {standing.detail(home) or cause}", advice=mend)
        return
    if not (outer := outer_address(case, gateway, host)):
        text = f"{gateway.name} has no IPv{case.version} address on the {name}."
        yield failed("external", text, advice="Give that network a subnet of this version.")
        return
    hop = outer[1].gateway_ip
    needed = remote == hop or not any(within(remote, s.cidr) for s in gateway.external_subnets)
    answer = evidence.ask(host, RouterProbe(gateway.router.id, (hop or "") if needed else ""))
    segment = next((each for each in network.segments if each.id == home.gateway_segment), None)
    seen = answer.routers.get(gateway.router.id) if answer else None
    if segment and (fault := hosts.uplink(evidence, host, network, segment)):
        yield fault
    elif not needed and segment and case.target_is_free:
        yield _stranger(evidence, gateway, host, Neighbour(segment.id, remote), name)
    elif not needed:
        yield unchecked("upstream", f"Nothing was sent across the {name} itself.")
    elif not hop:
        text = f"The {name} has no gateway."
        yield failed("upstream", text, advice=f"Set the gateway_ip of {outer[1].cidr}.")
    elif seen is None or hop not in seen.gateways:
        yield unchecked("upstream", f"The gateway of the {name} could not be asked.")
    elif seen.gateways[hop]:
        text = f"The gateway of the {name} answers."
        yield passed("upstream", text, f"The gateway of the {name}, {hop}, answers {host}.")
    else:
        yield failed(
            "upstream",
            f"The gateway of the {name} does not answer.",
            f"The gateway of the {name}, {hop}, does not answer {gateway.name} on {host}.",
            advice=f"It is not Quantum's. See that it is up, and on the LAN of {host}'s uplink.",
        )


def _stranger(
    evidence: Evidence, gateway: Gateway, host: str, probe: Neighbour, on: str
) -> Finding:
    """A member may know this, as the router would tell their guest the same by ICMP."""
    answer, where = evidence.ask(host, probe), f"{probe.address} on the {on}"
    answers = answer.neighbours.get(probe.key) if answer else None
    if answers is None:
        return unchecked("route", f"No port has {where}, and nothing was looked for there.")
    if answers:
        return passed("route", f"Something that is not Quantum's answers at {where}.")
    return failed(
        "route",
        f"Nothing answers at {where}, and no port or floating IP has it.",
        advice="Check the address against `openstack floating ip list`.",
        owner=gateway.router.project_id,
    )


def translation(evidence: Evidence, gateway: Gateway, host: str, floating: FloatingIp) -> Finding:
    what = f"Floating IP {floating.floating_ip_address}"
    seen = answer.routers.get(gateway.router.id) if (answer := evidence.of(host)) else None
    if floating.host not in ("", host):
        seen = None
    if floating.status_reason == translations.VIRTUAL:
        cause, mend = split(floating.status_reason)
        return failed("floating", f"{what}: {cause}", advice=mend, owner=floating.project_id)
    if not (seen and seen.state == "active"):
        return unchecked("floating", f"{what} was not looked at.")
    if floating.id in seen.floating_ips:
        return passed("floating", f"{what} leads to {floating.fixed_ip_address}.")
    text = f"{what} does not work on its router."
    return failed("floating", text, f"{text} {seen.reason or floating.status_reason}")


def no_floating(case: Case, gateway: Gateway, guest: Guest) -> Finding:
    port = guest.port
    several = sum("." in fixed.ip_address for fixed in port.fixed_ips) > 1
    to = ["--port", port.id, *(["--fixed-ip-address", guest.address] if several else [])]
    network_id = gateway.router.external_network_id or ""
    if spare := case.spare_floating.get(network_id):
        advice, words = f"Give it {spare}, which leads nowhere now.", ["set", *to, spare]
    else:
        advice = "Give it one."
        words = ["create", *_project(case, port.project_id), *to, network_id]
    return failed(
        "floating",
        f"The guest {guest.name} has no floating IP, and outside cannot reach {guest.address}.",
        advice=advice,
        fix=openstack("floating", "ip", *words),
        owner=port.project_id,
    )


def _project(case: Case, project_id: str) -> list[str]:
    return [] if project_id == case.caller.project_id else ["--project", project_id]
