"""The checks of one guest: from its port's record up to its own answers. No I/O."""

from collections.abc import Iterator

from quantum.core.why import hosts
from quantum.core.why.case import Case, Guest, Service, called
from quantum.core.why.evidence import Evidence
from quantum.core.why.findings import Finding, failed, on_host, openstack, passed, split, unchecked
from quantum.model.questions import GuestProbe, GuestSeen, Knock, Neighbour


def standing(case: Case, evidence: Evidence, guest: Guest) -> list[Finding]:
    port = _port(case, guest)
    if guest.host and case.hosts[guest.host].linux:
        found = [port, *_on_linux(case, evidence, guest)]
    else:
        found = [port, *_elsewhere(case, evidence, guest)]
    if guest.held:
        held = "The cloud's own switches are not ready for the port."
        cause, mend = split(guest.port.status_reason)
        found.insert(2, failed("listener", held, cause, advice=mend))
    return found


def _port(case: Case, guest: Guest) -> Finding:
    port, network = guest.port, guest.network
    for kind, each, name in (("port", port, guest.name), ("network", network, called(network))):
        if not each.admin_state_up:
            return failed(
                "port",
                f"{'The port of' if each is port else 'Network'} {name} is disabled.",
                advice="Enable it.",
                fix=openstack(kind, "set", "--enable", each.id),
                owner=each.project_id,
            )
    if not guest.address and (guest.host or port.ip_allocation != "deferred"):
        return failed(
            "port",
            f"The port of {guest.name} has no IPv{case.version} address.",
            advice="Give it one, with `openstack port set --fixed-ip subnet=SUBNET`.",
            owner=port.project_id,
        )
    return passed("port", f"Its port and network {called(network)} are enabled.")


def _on_linux(case: Case, evidence: Evidence, guest: Guest) -> Iterator[Finding]:
    host, name = guest.host, guest.name
    answer = evidence.ask(host, GuestProbe(guest.port.id, guest.address))
    to_dhcp = []
    if server := guest.dhcp_host:
        between = f"{name} and its DHCP server"
        to_dhcp = [hosts.crossing(evidence, guest.network, guest.segment, host, server, between)]
    silent = hosts.agent(case, evidence, host, "host", f"{name}'s host")
    repairs = " ".join(answer.repairs) if answer else ""
    yield silent or passed(
        "host",
        "Its host's agent answers.",
        f"The agent of {host} answers." + (repairs and f" It has just made repairs: {repairs}"),
    )
    seen = answer.guests.get(guest.port.id) if answer else None
    if not (answer and seen):
        why = hosts.errors(evidence, host)
        text = "Its device, its DHCP and its address were not looked at."
        yield unchecked("device", text, f"{text} {why}")
        return
    enabled = guest.port.admin_state_up and guest.network.admin_state_up
    yield _device(guest, seen) if enabled else unchecked("device", "Its device is cut off.")
    if fault := hosts.uplink(evidence, host, guest.network, guest.segment):
        yield fault
    else:
        way = hosts.carrier(guest.segment)
        yield passed("uplink", "Its host's uplink is up.", f"The uplink for {way} is up.")
    dropping = next((chain for chain in answer.chains if chain.drops), None)
    if seen.switched:
        yield passed("switch", "Probes cross its host's switch, from it and to it.")
    elif seen.switched is not None:
        yield _dropped(evidence, guest, "packets")
    elif dropping and not evidence.carried_ip(host):
        yield hosts.firewall(host, dropping)
    else:
        yield unchecked("switch", "No probe was sent across its host's switch.")
    if guest.subnet and enabled and not fault:
        yield _dhcp(guest, seen.dhcp_fault)
        yield from to_dhcp
    port = guest.port
    paired = any(pair.mac_address == seen.other_mac for pair in port.allowed_address_pairs)
    if seen.other_mac and port.port_security_enabled and not paired:
        yield failed(
            "address",
            f"The guest {name} uses the MAC {seen.other_mac}, but its port has {port.mac_address}.",
            advice="Give its NIC the port's MAC.",
            owner=port.project_id,
        )
    else:
        yield _address(case, guest, seen.answers, seen.uses)


def _elsewhere(case: Case, evidence: Evidence, guest: Guest) -> Iterator[Finding]:
    """On Xen or ESX, or cabled to the trunk. A Linux host asks for it from afar."""
    port, name = guest.port, guest.name
    probe = Neighbour(guest.segment.id, guest.address)
    askable = guest.address and (guest.host or not port.host)
    answer = evidence.ask(guest.witness, probe) if askable else None
    answers = answer.neighbours.get(probe.key) if answer else None
    if not guest.host and not answers:
        yield _unbound(guest)
        yield unchecked("device", "Its device, its DHCP and its address were not looked at.")
        return
    if not guest.host:
        yield passed("host", "It is on no host of Quantum's, but is on its network all the same.")
    elif silent := hosts.agent(case, evidence, guest.host, "host", f"{name}'s host"):
        yield silent
    else:
        yield passed("host", "Its host's agent answers.", f"The agent of {guest.host} is alive.")
        if port.status == "ACTIVE" or guest.held:
            yield passed("device", "Its device is wired.", "Its agent last reported its NIC wired.")
        elif port.admin_state_up and guest.network.admin_state_up:
            cause, mend = split(port.status_reason)
            yield failed("device", f"The device of {name} is not wired.", cause, advice=mend)
    if guest.subnet:
        yield _dhcp(guest, "", needed=not answers)
    yield _address(case, guest, answers, ())


def _unbound(guest: Guest) -> Finding:
    port = guest.port
    cause, mend = split(port.status_reason)
    if not port.host:
        cause = f"The port of {guest.name} is bound to no host."
    fix = ""
    if guest.found_on:
        mend = f"Bind it to {guest.found_on}."
        fix = openstack("port", "set", "--host", guest.found_on, port.id)
    return failed(
        "host",
        f"The port of {guest.name} could not be bound to its host." if port.host else cause,
        cause,
        advice=mend
        if port.host or fix
        else "Start a guest with it, or bind it to its guest's host.",
        fix=fix,
        owner=None if port.host else port.project_id,
    )


def _device(guest: Guest, seen: GuestSeen) -> Finding:
    name, host = guest.name, guest.host
    if seen.missing and guest.found_on:
        return failed(
            "device",
            f"The port of {name} is bound to the wrong host.",
            f"The port of {name} is bound to {host}, but its device is on {guest.found_on}.",
            advice=f"Bind it to {guest.found_on}.",
            fix=openstack("port", "set", "--host", guest.found_on, guest.port.id),
        )
    if seen.missing:
        return failed(
            "device",
            f"The device of {name} is missing from its host.",
            f"The device of {name} is missing from {host}.",
            advice="Start the guest, or attach the port to it again.",
            owner=guest.port.project_id,
        )
    if seen.refusal:
        cause, mend = split(seen.refusal.text)
        return failed(
            "device",
            f"The device of {name} is wrongly wired on its host.",
            f"On {host}, {cause}",
            advice="Take it off that bridge, and the agent will wire it."
            if seen.refusal.command
            else mend,
            fix=on_host(host, seen.refusal.command),
        )
    if not seen.carrier:
        return failed(
            "device",
            f"The link of {name} is down: the guest is off, or has turned its NIC off.",
            advice="Start the guest, or raise the NIC from its console.",
            owner=guest.port.project_id,
        )
    again = " The agent has just had to put it right." if seen.rewired else ""
    wired = f"{seen.device} is wired to {hosts.carrier(guest.segment)}.{again}"
    return passed("device", "Its device is wired.", f"Its device {wired}")


def _dropped(evidence: Evidence, guest: Guest, what: str) -> Finding:
    return hosts.suspect(evidence, [guest.host]) or failed(
        "switch",
        f"Something on its host drops {what} between its switch and {guest.name}.",
        f"Something on {guest.host} drops {what} between its switch and {guest.name}.",
        advice="Look there for another program's rules or traffic control.",
    )


def _dhcp(guest: Guest, own_fault: str, *, needed: bool = True) -> Finding:
    assert guest.subnet
    if not guest.subnet.enable_dhcp:
        return unchecked("dhcp", f"Subnet {guest.subnet.cidr} has no DHCP.")
    down = f"The DHCP server for {guest.name} is not running."
    if guest.dhcp_host == "":
        if not needed:
            return unchecked("dhcp", "No DHCP server serves it.")
        return failed(
            "dhcp",
            down,
            f"No network host serves DHCP to {guest.name}.",
            advice="Set `[agent] network_host = true` on a host that reaches its network.",
        )
    if fault := own_fault or guest.dhcp_fault:
        return failed(
            "dhcp",
            down,
            f"On {guest.dhcp_host or guest.host}, {fault}",
            advice="Remove what is in its way. The agent tries again every 5 s.",
        )
    reported = guest.dhcp_host and f"DHCP serves it from {guest.dhcp_host}, as that last reported."
    return passed("dhcp", "DHCP serves it.", reported or "")


def _address(case: Case, guest: Guest, answers: bool | None, uses: tuple[str, ...]) -> Finding:
    port, subnet, name, address = guest.port, guest.subnet, guest.name, guest.address
    if answers is None or subnet is None:
        return unchecked("address", "The guest could not be asked for its address.")
    if answers:
        return passed("address", f"The guest answers at {address}.")
    if uses:
        how = "take its address by DHCP" if subnet.enable_dhcp else f"use {address}"
        return failed(
            "address",
            f"The guest {name} uses {', '.join(uses[:3])}, but its port has {address}.",
            advice=f"From its console, set it to {how}.",
            owner=port.project_id,
        )
    if not subnet.enable_dhcp:
        return failed(
            "address",
            f"Subnet {subnet.cidr} has no DHCP, and {name} has not set {address} itself.",
            advice="Turn DHCP on and have the guest ask again, or set the address in the guest.",
            fix=openstack("subnet", "set", "--dhcp", subnet.id),
            owner=subnet.project_id,
        )
    cause = f"The guest {name} has a lease on {address}, but does not answer at it."
    advice = "It may be paused or hung, or have changed its address. Look at its console."
    if subnet.is_autoconfigured:
        cause = f"The guest {name} has not given itself {address}."
        advice = "Set it to take router advertisements, and to make its address from its MAC."
    elif not port.dhcp_expires_at or port.dhcp_expires_at <= case.now:
        cause = f"The guest {name} has never asked for a lease, so it does not have {address}."
        if port.dhcp_asked_at:
            how = (
                "has let its lease run out" if port.dhcp_expires_at else "has given its lease back"
            )
            cause = f"The guest {name} {how}, so it does not have {address}."
        advice = "If it has finished booting, start a DHCP client from its console."
    return failed("address", cause, advice=advice, owner=port.project_id)


def neighbour(case: Case, evidence: Evidence, guest: Guest, address: str) -> Finding:
    """An address on the guest's subnet that no known guest has. It is often a slip of the hand."""
    network, probe = guest.network, Neighbour(guest.segment.id, address)
    mine = case.caller.is_admin or (case.caller.owns(network.project_id) and not network.shared)
    answer = evidence.ask(guest.witness, probe) if mine else None
    answers = answer.neighbours.get(probe.key) if answer else None
    if answers is None:
        return unchecked("route", f"{address} is on its subnet, but is no guest that you can see.")
    if answers:
        return unchecked("route", f"Something answers at {address}, but it is no known guest.")
    return failed(
        "route",
        f"Nothing answers at {address} on network {called(network)}, and no known guest has it.",
        advice=f"Check the address against `{openstack('port', 'list', '--network', network.id)}`.",
        owner=network.project_id,
    )


def knock(
    case: Case, evidence: Evidence, guest: Guest, service: Service, source: str, *, clear: bool
) -> Finding:
    """Unless the path so far is `clear`, silence says nothing of the guest."""
    name, owner = guest.name, guest.port.project_id
    probe = Knock(guest.port.id, source, service.number(case.version), service.port)
    answer = evidence.ask(guest.host, probe)
    seen = answer.guests.get(guest.port.id) if answer else None
    if seen and seen.reply == "open":
        return passed("guest", f"The guest {name} answers {service}.")
    if seen and seen.reply == "closed":
        return failed(
            "guest",
            f"Nothing in {name} listens on {service}.",
            advice=f"Start the service, and have it listen on {guest.address} or on all addresses.",
            owner=owner,
        )
    if seen and seen.reply:
        text = f"A firewall inside {name} rejects {service}."
        return failed("guest", text, advice="Open it from the guest's console.", owner=owner)
    if not (seen and clear) or seen.delivered is None:
        return unchecked("guest", f"Whether {name} answers {service} could not be told.")
    if not seen.delivered:
        return _dropped(evidence, guest, str(service))
    if service.protocol == "udp":
        return unchecked("guest", f"{service} reaches {name}, which need not answer, and did not.")
    if seen.sought and seen.sought == source:
        return unchecked("guest", f"The guest got {service}, but found no {source} to answer.")
    nics = ", or it answers by another of its NICs" if guest.other_nics else ""
    return failed(
        "guest",
        f"The guest {name} gets {service}, but does not answer it.",
        advice=f"Look inside it: a firewall drops it, or it has no route back{nics}.",
        owner=owner,
    )
