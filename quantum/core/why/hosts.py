"""The checks of hosts, and of the networks between them. Nothing here does I/O."""

from collections.abc import Iterable

from quantum.core.why.case import Case, called
from quantum.core.why.evidence import Evidence
from quantum.core.why.findings import Finding, failed, on_host, openstack, passed, split, unchecked
from quantum.model import Network, Segment
from quantum.model.questions import Chain, Crossing

_TOGETHER_SECONDS = 0.3  # Hosts that listened at once for so long have each sent six times.
_LEAST_MTU = 1280  # IPv6's.


def agent(case: Case, evidence: Evidence, host: str, check: str, whose: str) -> Finding | None:
    """Why nothing is known of a host now. `whose` names it for a member."""
    facts, answer = case.hosts.get(host), evidence.of(host)
    if facts and facts.alive and (answer or not facts.linux):
        if not (answer and answer.outage):
            return None
        cause, mend = split(answer.outage)
        text, advice = f"The switch of {whose} is down.", f"Look at that host's switch. {mend}"
        return failed(check, text, f"On {host}, {cause}", advice=advice)
    how = "did not answer in time"
    if facts and not facts.alive:
        how = f"has been silent for {_span(facts.silent_for)}"
    return failed(
        check,
        f"The agent of {whose} does not answer.",
        f"The agent of {host} {how}.",
        advice="See that the host is up and reaches the server, and restart its agent.",
        fix=on_host(host, ["systemctl", "restart", "quantum-agent"]),
    )


def uplink(evidence: Evidence, host: str, network: Network, segment: Segment) -> Finding | None:
    answer = evidence.of(host)
    if not (answer and (trouble := answer.segments.get(segment.id))):
        return None
    cause, mend = split(trouble.text)
    return failed(
        "uplink",
        f"The cloud's wiring for network {called(network)} has a fault.",
        f"On {host}, {cause[:1].lower()}{cause[1:]}",
        advice=mend or "Check its cable and its switch port.",
        fix=on_host(host, trouble.command),
    )


def firewall(host: str, chain: Chain) -> Finding:
    return failed(
        "firewall",
        "A firewall that is not Quantum's drops the guest's packets.",
        f"On {host}, another program's firewall drops forwarded packets, in {chain.name}.",
        advice="Have that chain accept guests' packets, and keep that in its program's config.",
        fix=on_host(host, chain.command),
    )


def suspect(evidence: Evidence, hosts: Iterable[str]) -> Finding | None:
    """The likeliest firewall, once a probe has shown that something drops IP on these hosts."""
    found = [(host, c) for host in hosts if (answer := evidence.of(host)) for c in answer.chains]
    return firewall(*max(found, key=lambda each: each[1].drops)) if found else None


def crossing(
    evidence: Evidence, network: Network, segment: Segment, one: str, other: str, between: str
) -> Finding:
    """A member reads the same whether or not the two are one host."""
    name = f"Network {called(network)}"
    fine = f"{name} carries packets of {network.mtu} bytes between {between}."
    unknown = f"{name} could not be probed between {between}."
    if one == other and (own := evidence.of(one)) and not own.outage:
        return passed("trunk", fine, f"Nothing lies between {between}: both are on {one}.")
    if not (evidence.can_ask(one) and evidence.can_ask(other)) or one == other:
        return unchecked("trunk", unknown, f"{unknown} That takes a live Linux host at each end.")
    sides = [(one, Crossing(segment.id, other)), (other, Crossing(segment.id, one))]
    answers = [evidence.ask(host, probe) for host, probe in sides]
    for host, _ in sides:
        if fault := uplink(evidence, host, network, segment):
            return fault
    seen = [
        each
        for answer, (_, probe) in zip(answers, sides, strict=True)
        if answer and (each := answer.crossings.get(probe.key))
    ]
    if len(seen) < 2:
        return unchecked("trunk", unknown, f"{unknown} {errors(evidence, one, other)}")
    way, ends = carrier(segment), f"between {one} and {other}"
    if (largest := min(each.largest for each in seen)) >= network.mtu:
        return passed("trunk", fine, f"{way} carries {network.mtu} bytes each way {ends}.")
    # By the server's own stamps, each listened from no later and until no earlier than this.
    windows = [
        (heard.answered_at - each.began_ago, heard.asked_at + each.ended_after)
        for heard, each in zip((evidence.heard[one], evidence.heard[other]), seen, strict=True)
    ]
    if min(end for _, end in windows) - max(at for at, _ in windows) < _TOGETHER_SECONDS:
        return unchecked("trunk", unknown, f"{unknown} The hosts were too slow to meet.")
    if not all(each.met for each in seen):
        mend = f"Allow {way} on the switch ports of both, and on every trunk between them."
        if segment.network_type == "vxlan":
            mend = "Let UDP port 4789 pass between their tunnel addresses."
        elif segment.network_type == "flat":
            mend = "Put the uplinks of both on one LAN."
        return failed(
            "trunk",
            f"{name} carries nothing between {between}.",
            f"{way} does not pass {ends}, though both have their uplinks.",
            advice=mend,
        )
    if not largest:
        return suspect(evidence, [one, other]) or failed(
            "firewall",
            "A firewall that is not Quantum's drops the guest's packets.",
            f"{way} carries frames {ends}, but something drops those that hold IP.",
            advice="Look at both hosts' firewalls, and at the access lists of the switches.",
        )
    lower = openstack("network", "set", "--mtu", largest, network.id)
    return failed(
        "mtu",
        f"{name} has an MTU of {network.mtu}, but loses packets over {largest} bytes.",
        f"{name} has an MTU of {network.mtu}, but {way} carries only {largest} bytes {ends}.",
        advice=(
            "Have the MTU of the switches on the way raised. Or lower the network's, which "
            "each guest learns when it renews its lease."
        ),
        fix=lower if largest >= _LEAST_MTU else "",
        owner=network.project_id,
    )


def carrier(segment: Segment) -> str:
    if segment.network_type == "flat":
        return f"the flat network on {segment.physical_network}"
    return f"{segment.network_type.upper()} {segment.segmentation_id}"


def errors(evidence: Evidence, *hosts: str) -> str:
    return " ".join(f"On {h}: {a.error}" for h in hosts if (a := evidence.of(h)) and a.error)


def _span(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.0f} s"
