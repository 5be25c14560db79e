"""The flows for what a filtered guest may always send and hear, and what it may never send."""

from quantum.model.filters import PortFilter
from quantum.model.verdicts import (
    BEFORE_AN_ADDRESS,
    DHCP_CLIENT,
    DHCP_SERVER,
    DISCOVERY_IN,
    DISCOVERY_OUT,
    NEIGHBOUR_ADVERTISEMENT,
    NEIGHBOUR_SOLICITATION,
    ROUTERS_ONLY,
)
from quantum_agents.switches.ovs.tables import (
    ALLOWED,
    ARRIVING,
    DESCRIBE,
    FRAGMENT,
    FRAGMENTS,
    FROM_GUEST,
    HEADER,
    INWARD,
    LEAVING,
    NAMED_MAC,
    PORT,
    REASSEMBLED,
    SOURCES,
    TARGETS,
    TRACKED,
    VERDICT,
    Flows,
    flag,
    flagged,
    go,
)

_IP, _UDP, _ICMP = {4: "ip", 6: "ipv6"}, {4: "udp", 6: "udp6"}, {4: "icmp", 6: "icmp6"}
# The kernel caches a verdict by the target and MAC only if a flow matched the whole type and code.
_SOLICITS = f"icmp6,icmp_type={NEIGHBOUR_SOLICITATION},icmp_code=0"
_ADVERTISES = f"icmp6,icmp_type={NEIGHBOUR_ADVERTISEMENT},icmp_code=0"
_NO_MAC = "00:00:00:00:00:00"
_TRACK = f"ct(table={TRACKED},zone={PORT}[0..15])"


def fixed(*, userspace: bool) -> Flows:
    return _leaving() | _arriving(userspace) | _fragments()


def port(number: int, filter: PortFilter) -> Flows:
    flows = {}
    for mac in filter.mac_addresses:
        mine = f"priority=10,in_port={number},dl_src={mac}"
        flows[f"table={SOURCES},{mine},arp,arp_sha={mac},arp_spa=0.0.0.0"] = go(FROM_GUEST)
        flows[f"table={NAMED_MAC},{mine},{_SOLICITS},nd_sll={mac}"] = go(FROM_GUEST)
        flows[f"table={NAMED_MAC},{mine},{_ADVERTISES},nd_tll={mac}"] = go(TARGETS)
    for source in filter.sources:
        mac, prefix = source.mac_address, source.prefix
        mine = f"priority=11,in_port={number},dl_src={mac}"
        if ":" in prefix:
            flows[f"table={SOURCES},{mine},ipv6,ipv6_src={prefix}"] = go(LEAVING)
            flows[f"table={TARGETS},{mine},{_ADVERTISES},nd_target={prefix}"] = go(FROM_GUEST)
        else:
            flows[f"table={SOURCES},{mine},ip,nw_src={prefix}"] = go(LEAVING)
            flows[f"table={SOURCES},{mine},arp,arp_sha={mac},arp_spa={prefix}"] = go(FROM_GUEST)
    return flows


def _leaving() -> Flows:
    asks = {v: f"{_UDP[v]},tp_src={DHCP_CLIENT[v]},tp_dst={DHCP_SERVER[v]}" for v in _IP}
    flows = {
        f"table={SOURCES},priority=30,{asks[4]},nw_src=0.0.0.0": go(LEAVING),
        f"table={SOURCES},priority=20,ip,nw_src=0.0.0.0": "drop",
        f"table={SOURCES},priority=20,ipv6,ipv6_src=::": "drop",
        # That is how the switch reads one with two MACs in it, of which a guest would take one.
        f"table={NAMED_MAC},priority=20,{_SOLICITS},nd_target=::": "drop",
        f"table={NAMED_MAC},priority=20,{_ADVERTISES},nd_target=::": "drop",
        f"table={NAMED_MAC},priority=10,{_SOLICITS},nd_sll={_NO_MAC}": go(FROM_GUEST),
        f"table={NAMED_MAC},priority=10,{_ADVERTISES},nd_tll={_NO_MAC}": go(TARGETS),
        f"table={NAMED_MAC},priority=5,{_SOLICITS}": "drop",
        f"table={NAMED_MAC},priority=5,{_ADVERTISES}": "drop",
    }
    for kind in BEFORE_AN_ADDRESS:
        flows[f"table={SOURCES},priority=30,icmp6,icmp_type={kind},ipv6_src=::"] = go(LEAVING)
    for kind in DISCOVERY_OUT:
        names_a_mac = kind in (NEIGHBOUR_SOLICITATION, NEIGHBOUR_ADVERTISEMENT)
        onward = NAMED_MAC if names_a_mac else FROM_GUEST
        flows[f"table={LEAVING},priority=20,icmp6,icmp_type={kind}"] = go(onward)
    for version, ip in _IP.items():
        flows[f"table={LEAVING},priority=30,{ip},ip_frag=yes"] = f"{flag(FRAGMENT)},{_TRACK}"
        flows[f"table={LEAVING},priority=20,{asks[version]}"] = go(FROM_GUEST)
        flows[f"table={LEAVING},priority=20,{_UDP[version]},tp_dst={DHCP_CLIENT[version]}"] = "drop"
        for kind in ROUTERS_ONLY[version]:
            flows[f"table={LEAVING},priority=20,{_ICMP[version]},icmp_type={kind}"] = "drop"
        flows[f"table={LEAVING},priority=10,{ip}"] = _TRACK
    return flows


def _arriving(userspace: bool) -> Flows:
    """Each receiver of a flood costs two resubmits here, of the 4,096 that a frame may have."""
    deliver = f"output:{PORT}[0..15]"
    # The userspace tracker lets go of stale fragments, anyone's, among the packets that it is next
    # given. They must not go on to a flood's other ports. The kernel allows too few nested copies.
    apart = f"clone({_TRACK})" if userspace else _TRACK
    flows = {f"table={ARRIVING},priority=20,arp": deliver}
    for kind in DISCOVERY_IN:
        flows[f"table={ARRIVING},priority=20,icmp6,icmp_type={kind}"] = deliver
    for version, ip in _IP.items():
        answers = f"{_UDP[version]},tp_src={DHCP_SERVER[version]},tp_dst={DHCP_CLIENT[version]}"
        flows[f"table={ARRIVING},priority=30,{ip},ip_frag=yes"] = f"{flag(FRAGMENT)},{apart}"
        flows[f"table={ARRIVING},priority=20,{answers}"] = deliver
        flows[f"table={ARRIVING},priority=11,{ip},reg2=0"] = _TRACK  # It is not being flooded.
        flows[f"table={ARRIVING},priority=10,{ip}"] = apart
    return flows


def _fragments() -> Flows:
    """The same for a datagram that came in pieces, once the tracker has seen all of them.

    The kernel's hands it back whole. The userspace one hands back the pieces: the first is judged,
    and the tracker then holds the others until that one joins them.
    """
    allow = f"{flag(ALLOWED)},{go(VERDICT)}"
    outward, inward = flagged(off=INWARD), flagged(INWARD)
    flows = {
        f"table={FRAGMENTS},priority=40,{flagged(off=FRAGMENT)}": go(DESCRIBE),
        f"table={FRAGMENTS},priority=10": go(DESCRIBE),
        f"table={REASSEMBLED},priority=10": go(DESCRIBE),
    }
    ports = f"move:udp_src[]->{HEADER}[16..31],move:udp_dst[]->{HEADER}[0..15]"
    for version, ip in _IP.items():
        udp, icmp = _UDP[version], _ICMP[version]
        client, server = DHCP_CLIENT[version], DHCP_SERVER[version]
        kind = f"move:{'icmp' if version == 4 else 'icmpv6'}_type[]->{HEADER}[0..7]"
        fixed = f"table={REASSEMBLED},priority=20"
        flows |= {
            f"table={FRAGMENTS},priority=30,{ip},ip_frag=later": allow,
            f"table={FRAGMENTS},priority=20,{udp}": f"{ports},{go(REASSEMBLED)}",
            f"table={FRAGMENTS},priority=20,{icmp}": f"{kind},{go(REASSEMBLED)}",
            f"{fixed},{udp},{outward},{HEADER}={client:#x}/0xffff": "drop",
            f"{fixed},{udp},{outward},{HEADER}={client << 16 | server:#x}": allow,
            f"{fixed},{udp},{inward},{HEADER}={server << 16 | client:#x}": allow,
        }
        # RFC 6980 forbids neighbour discovery in fragments.
        discovery = (NEIGHBOUR_SOLICITATION, NEIGHBOUR_ADVERTISEMENT) if version == 6 else ()
        for never in (*ROUTERS_ONLY[version], *discovery):
            flows[f"{fixed},{icmp},{outward},{HEADER}={never:#x}"] = "drop"
    return flows
