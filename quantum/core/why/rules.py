"""What security groups say to a connection, and the rule that would allow it. No I/O."""

from ipaddress import ip_network

from msgspec.structs import replace

from quantum.core.why.case import Case, Guest, Service
from quantum.core.why.findings import Finding, failed, openstack, passed
from quantum.core.why.subjects import ANYONE
from quantum.hints import one_line
from quantum.model import filters, verdicts
from quantum.model.filters import Direction, PortFilter

_ECHO = {4: 8, 6: 128}
_SOME_PORT = 49152


def judge(case: Case, guest: Guest, way: Direction, service: Service, remote: str) -> Finding:
    port = guest.port
    if not port.port_security_enabled:
        return passed(way, f"The port of {guest.name} has no port security, so all is allowed.")
    if guest.host and not port.vif_details.get("port_filter"):
        return passed(way, f"No security group is enforced where {guest.name} runs.")
    if not guest.host and not port.host:
        return passed(way, f"No security group is enforced while {guest.name} is on no host.")
    source, destination = (guest.address, remote) if way == "egress" else (remote, guest.address)
    packet = verdicts.Packet(
        source_mac=port.mac_address.lower(),
        source=source,
        destination=destination,
        protocol=service.number(case.version),
        source_port=_SOME_PORT if service.port else None,
        destination_port=service.port or None,
        icmp_type=None if service.port else _ECHO[case.version],
        icmp_code=None if service.port else 0,
    )
    its = PortFilter(
        mac_address=packet.source_mac, sources=filters.sources(port), groups=port.security_groups
    )
    verdict = verdicts.judge(its, case.groups, case.members, way, packet)
    anywhere = remote == ANYONE[case.version]
    other = "anywhere" if anywhere else remote
    what = f"{service} out to {other}" if way == "egress" else f"{service} in from {other}"
    if verdict.passes:
        group = one_line(case.group_names.get(verdict.group_id, "")) or verdict.group_id[:8]
        return passed(way, f"Security group {group} of {guest.name} lets {what}.")
    if not verdict.reason.startswith(f"no {way} rule"):
        text = f"The filter of {guest.name} never lets {what}: {verdict.reason}."
        return failed(way, text, advice="Use another port number.", owner=port.project_id)
    prefix = ("0.0.0.0/0" if case.version == 4 else "::/0") if anywhere else ip_network(remote)
    project = [] if port.project_id == case.caller.project_id else ["--project", port.project_id]
    rule = [
        *("security", "group", "rule", "create", *project, f"--{way}"),
        *(["--ethertype", "IPv6"] if case.version == 6 else []),
        *("--protocol", service.protocol, *(["--dst-port", service.port] if service.port else [])),
        *("--remote-ip", prefix),
    ]
    if port.security_groups:
        id = port.security_groups[0]
        fix = openstack(*rule, id)
        advice = f"Add one to group {case.group_names.get(id) or id[:8]}, for every guest in it."
    else:
        name = f"port-{port.id[:8]}"
        commands = (
            openstack("security", "group", "create", *project, name),
            openstack(*rule, name),
            openstack("port", "set", "--security-group", name, port.id),
        )
        fix, advice = " && ".join(commands), "The port is in no group. Give it one."
    text = f"No {way} rule of {guest.name}'s security groups lets {what}."
    if others := _admitted(case, its, way, packet):
        turn, side = ("out", "to") if way == "egress" else ("in", "from")
        text = (
            f"The security groups of {guest.name} let {service} {turn} {side} {others}, "
            f"but not {side} {'every address' if anywhere else remote}."
        )
        advice = advice.replace("Add one", "If you need that, add a rule", 1)
    if anywhere:
        advice += " To narrow it, ask about one address."
    return failed(way, text, advice=advice, fix=fix, owner=port.project_id)


def _admitted(case: Case, its: PortFilter, way: Direction, packet: verdicts.Packet) -> str:
    """The first few prefixes for which a rule allows the same connection."""
    end = "destination" if way == "egress" else "source"
    found: dict[str, None] = {}
    for id in its.groups:
        for rule in case.groups[id].rules if id in case.groups else ():
            if rule.remote_prefix and rule.ip_version == case.version:
                alone = {id: filters.Group(id=id, rules=(rule,))}
                moved = replace(packet, **{end: str(ip_network(rule.remote_prefix)[0])})
                if verdicts.judge(replace(its, groups=(id,)), alone, (), way, moved).passes:
                    found[rule.remote_prefix] = None
    return ", ".join([*found][:3]) + (" and others" if len(found) > 3 else "")
