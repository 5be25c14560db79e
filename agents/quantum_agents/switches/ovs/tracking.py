"""The flows that make a filter stateful. Nothing here does I/O.

Every packet is judged as its connection's first packet would be now. So a connection ends with the
rule or the membership that allowed it, and no entry is ever flushed. Each port has its own zone,
which sees both directions whatever path they take. Entries bear their port's mark, so those that
an earlier holder of the zone left count for nothing.
"""

from itertools import permutations, product

from quantum.model.filters import SCTP
from quantum.model.verdicts import ICMP_OF
from quantum_agents.switch import Wiring
from quantum_agents.switches.ovs.tables import (
    ALLOWED,
    ASSOCIATIONS,
    CONFIRMED,
    DESCRIBE,
    FLAGS,
    FRAGMENT,
    FRAGMENTS,
    FROM_GUEST,
    GROUP,
    HEADER,
    INGRESS_BIT,
    INWARD,
    IPV6_BIT,
    MARK,
    NEW,
    OPEN,
    OWN,
    PASSED,
    PORT,
    PORT_GROUPS,
    PROTOCOL_BIT,
    REMOTE,
    RESUMING,
    REVERSED,
    SERVICE,
    STATE,
    TRACKED,
    VERDICT,
    Flows,
    digest,
    flag,
    flagged,
    go,
)

RESUME_SECONDS = 300  # TCP tries again at least every 120 s.

_SCTP_SECONDS = 210  # As in Linux's tracker. Its heartbeats come every 30 s.
_MOST_ASSOCIATIONS = 16384
_VALID = "ct_state=+trk-inv"
_ANY_SIDE = "0xfffffffe"
_PROTOCOL = f"{SERVICE}[{PROTOCOL_BIT}..{PROTOCOL_BIT + 7}]"


def enter(number: int, wiring: Wiring, *, inward: bool) -> str:
    """The actions that say whose filter a packet is about to meet."""
    return (
        f"set_field:{INWARD * inward}->{FLAGS},set_field:{number}->{PORT},"
        f"set_field:{_mark(wiring) | inward:#x}->{MARK}"
    )


def port(number: int, wiring: Wiring, *, userspace: bool) -> Flows:
    """The zone is checked, as the userspace tracker may hand back another zone's fragments."""
    mine = f"{PORT}={number},ct_zone={number}"
    marked = f"{mine},ct_mark={_mark(wiring):#x}/{_ANY_SIDE}"
    return {
        f"table={TRACKED},priority=20,{marked}": f"{flag(OWN)},{go(STATE)}",
        f"table={TRACKED},priority=10,{mine}": go(STATE),
        **({f"table={CONFIRMED},priority=10,{mine},{_VALID}": go(PASSED)} if userspace else {}),
    }


def resuming(number: int, wiring: Wiring) -> Flows:
    """For a port whose connections the tracker has lost, or never saw.

    For a while, a TCP segment from mid-stream passes if the rules allow what it would be a reply
    to. It opens nothing. If the connection is real, the other end's answer does.
    """
    if not wiring.filter:
        return {}
    mine = f"{PORT}={number},{MARK}={_mark(wiring):#x}/{_ANY_SIDE}"
    return {f"table={RESUMING},priority=10,hard_timeout={RESUME_SECONDS},{mine}": go(DESCRIBE)}


def fixed(*, userspace: bool) -> Flows:
    flows = _states() | _verdicts(userspace)
    for version, ingress in product((4, 6), (0, 1)):
        flows |= _descriptions(version, ingress)
        if userspace:
            flows |= _associations(version, ingress)
    return flows


def _mark(wiring: Wiring) -> int:
    return (digest(wiring.port_id, 4) | 2) & ~1


def _opened(ingress: int) -> str:
    return f"set_field:{ingress << INGRESS_BIT:#x}->{SERVICE}"


def _states() -> Flows:
    """What the tracker cannot follow, such as most types of ICMP, is judged by itself."""
    flows = {
        f"table={STATE},priority=40,{ip},ip_frag=yes,ct_state=+trk+inv": "drop"
        for ip in ("ip", "ipv6")
    }
    for inward in (0, 1):
        side = f"{FLAGS}={INWARD * inward}/{INWARD}"
        alone = f"{_opened(inward)},{go(FRAGMENTS)}"
        flows[f"table={STATE},priority=20,{side},{_VALID}-rel"] = f"{flag(NEW)},{alone}"
        flows[f"table={STATE},priority=10,{side}"] = alone
        for ingress in (0, 1):
            own = f"{FLAGS}={OWN | INWARD * inward}/{OWN | INWARD},ct_mark={ingress}/1"
            reply = "-rpl" if ingress == inward else "+rpl"
            flows[f"table={STATE},priority=30,{own},{_VALID}{reply}"] = (
                f"{flag(OPEN)},{_opened(ingress)},{go(FRAGMENTS)}"
            )
    return flows


def _descriptions(version: int, ingress: int) -> Flows:
    ip, address, bits = ("ip", "nw", 32) if version == 4 else ("ipv6", "ipv6", 128)
    six, icmp = ("", "icmp") if version == 4 else ("6", "icmpv6")
    remote, local = ("src", "dst") if ingress else ("dst", "src")
    flows = {}

    def describe(priority: int, match: str, far: str, protocol: str, *fields: str) -> None:
        side = f"{SERVICE}={ingress << INGRESS_BIT:#x}/{1 << INGRESS_BIT:#x}"
        moves = (f"{far}[]->{REMOTE}[0..{bits - 1}]", f"{protocol}[]->{_PROTOCOL}", *fields)
        flows[f"table={DESCRIBE},priority={priority},{side},{match}"] = ",".join(
            [
                f"load:{int(version == 6)}->{SERVICE}[{IPV6_BIT}]",
                *(f"move:{move}" for move in moves),
                go(PORT_GROUPS),
            ]
        )

    def port_in(field: str) -> str:
        return f"{field}[]->{SERVICE}[0..15]"

    def icmp_in(kind: str, code: str) -> tuple[str, str]:
        return f"{kind}[0..7]->{SERVICE}[8..15]", f"{code}[0..7]->{SERVICE}[0..7]"

    itself = f"{address}_{remote}", "nw_proto"
    describe(10, ip, *itself)
    describe(11, f"icmp{six}", *itself, *icmp_in(f"{icmp}_type", f"{icmp}_code"))
    for name in ("tcp", "udp", "sctp"):
        describe(11, f"{name}{six}", *itself, port_in(f"{name}_dst"))

    known, first = f"{flagged(OPEN)},{_VALID}", (f"ct_{address}_{remote}", "ct_nw_proto")
    describe(20, f"{ip},{known}", *first, port_in("ct_tp_dst"))
    pinged = f"{ip},{known},ct_nw_proto={ICMP_OF[version]}"
    describe(21, pinged, *first, *icmp_in("ct_tp_src", "ct_tp_dst"))

    answered = f"{address}_{local}", "nw_proto"
    for name in ("tcp", "sctp"):
        describe(30, f"{name}{six},{flagged(REVERSED)}", *answered, port_in(f"{name}_src"))
    return flows


def _associations(version: int, inward: int) -> Flows:
    """The userspace tracker does not read SCTP's ports, so the switch learns them instead."""
    sctp, kind, address = ("sctp", 0x800, "nw") if version == 4 else ("sctp6", 0x86DD, "ipv6")
    swapped = (
        f"{f}_{a}={f}_{b}" for f in (address, "sctp") for a, b in permutations(("src", "dst"))
    )
    learn = (
        f"learn(table={ASSOCIATIONS},hard_timeout={_SCTP_SECONDS},limit={_MOST_ASSOCIATIONS},"
        f"{PORT}[],{MARK}[1..31],{FLAGS}[0]={1 - inward},eth_type={kind:#x},nw_proto={SCTP},"
        f"{','.join(swapped)},{flag(REVERSED)},load:{inward}->{SERVICE}[{INGRESS_BIT}])"
    )
    opens = f"{FLAGS}={ALLOWED | INWARD * inward}/{ALLOWED | REVERSED | INWARD}"
    return {
        f"table={STATE},priority=35,{sctp},{FLAGS}={INWARD * inward}/{INWARD}": (
            f"{_opened(inward)},{go(ASSOCIATIONS)},{go(FRAGMENTS)}"
        ),
        f"table={VERDICT},priority=50,{sctp},ip_frag=no,{opens}": (
            f"{learn},{flag(REVERSED)},{go(VERDICT)}"
        ),
    }


def _verdicts(userspace: bool) -> Flows:
    # The switch keeps a record for each set of registers that it sees go through the tracker.
    forget = ",".join(f"set_field:0->{register}" for register in (SERVICE, HEADER, REMOTE, GROUP))
    zone, mark = f"zone={PORT}[0..15]", f"exec(move:{MARK}[]->ct_mark[])"
    commit = f"ct(commit,force,{zone},{mark}),{go(PASSED)}"
    flows = {
        f"table={VERDICT},priority=20,{flagged(ALLOWED)}": f"{forget},{go(PASSED)}",
        f"table={PASSED},priority=10,{flagged(INWARD)}": f"output:{PORT}[0..15]",
        f"table={PASSED},priority=10,{flagged(off=INWARD)}": go(FROM_GUEST),
    }
    for ip, tcp in (("ip", "tcp"), ("ipv6", "tcp6")):
        if userspace:
            commit = f"ct(commit,force,table={CONFIRMED},{zone},{mark})"
            flows[f"table={VERDICT},priority=30,{ip},{flagged(ALLOWED | FRAGMENT)}"] = (
                f"{forget},ct(table={CONFIRMED},{zone})"
            )
        flows[f"table={VERDICT},priority=40,{ip},{flagged(ALLOWED | NEW)}"] = f"{forget},{commit}"
        for inward in (0, 1):
            refused = f"{FLAGS}={NEW | INWARD * inward}/{NEW | INWARD | FRAGMENT}"
            flows[f"table={VERDICT},priority=10,{tcp},tcp_flags=+ack-syn,{refused}"] = (
                f"{flag(NEW, 0)},{flag(REVERSED)},{_opened(1 - inward)},{go(RESUMING)}"
            )
    return flows
