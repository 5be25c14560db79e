"""The nftables rules of a router's namespace, and of an edge's. No I/O."""

from collections.abc import Iterable, Mapping
from ipaddress import IPv4Network, IPv6Network, collapse_addresses, ip_network

from msgspec import Struct

from quantum.model.hostrouter import HostFloatingIp
from quantum_agents.layouts import Table

OUT = "out"
"""The device that leads to the external network, or to the edge."""
TRANSIT = IPv4Network("0.0.0.0/8")
"""Numbers the links between routers and their edge. No subnet may be in it."""
FROM_OUTSIDE = 1
"""The edge's mark for what the external network sent."""

_LINK_LOCAL = IPv4Network("169.254.0.0/16")  # The external network may have a metadata service too.


class Nat(Struct, frozen=True, kw_only=True):
    """What a router translates, and what it lets by."""

    source: str
    """The address that guests' IPv4 takes on its way out. Empty if it keeps its own."""
    hairpin: str
    """The address that one guest seems to have when it calls another's floating IP."""
    own: tuple[str, ...]
    """The router's IPv4 addresses on `OUT`."""
    subnets: tuple[str, ...]
    behind: tuple[str, ...]
    """Its subnets, and what its extra routes reach through them."""
    routed: tuple[str, ...]
    """What may come and go untranslated."""
    floating: tuple[HostFloatingIp, ...]
    masks: Mapping[str, str]
    """For a masqueraded guest's address, the router's on that subnet."""
    marks: Mapping[str, int]
    """For a diverted guest's address, the routing table that leads to its real gateway."""
    undiverted: tuple[tuple[str, str], ...]
    """Sources and destinations for which a subnet's own routes name this router."""
    metadata: tuple[str, ...]


def router_table(nat: Nat, moving: Iterable[str]) -> Table:
    """A guest that is `moving` in waits for its floating IP, if it has one. To go out from another
    address meanwhile would reset its connections."""
    floating = {each.address for each in nat.floating}
    as_floating = {each.fixed_address: each.address for each in nat.floating}
    undiverted = (f"ip saddr {cidr} ip daddr {to} accept" for cidr, to in nat.undiverted)
    metadata = f"ip daddr {{ {', '.join(nat.metadata)} }}" if nat.metadata else ""
    body = f"""
        map to_fixed {{ type ipv4_addr : ipv4_addr; }}
        map to_floating {{ type ipv4_addr : ipv4_addr; }}
        map masks {{ type ipv4_addr : ipv4_addr; }}
        map marks {{ type ipv4_addr : mark; }}
        set outer {{ type ipv4_addr; }}
        set moving {{ type ipv4_addr; }}
        {_ranges("subnets", nat.subnets)}
        {_ranges("behind", nat.behind)}
        {_ranges("routed", nat.routed)}

        chain destinations {{
            type nat hook prerouting priority dstnat
            dnat ip to ip daddr map @to_fixed
        }}
        chain diversion {{
            type filter hook prerouting priority dstnat + 10
            ct status dnat accept
            {"; ".join(undiverted)}
            iifname != "{OUT}" meta mark set ip saddr map @marks
        }}
        chain to_router {{
            type filter hook input priority filter
            iif lo accept
            ct state established,related accept
            ip6 saddr fe80::/64 ip6 nexthdr vrrp accept
            meta l4proto ipv6-icmp accept
            iifname "{OUT}" ip daddr @outer icmp type echo-request accept
            iifname "{OUT}" drop
            ip daddr != {TRANSIT} icmp type echo-request accept
            {metadata and f"{metadata} accept"}
            drop
        }}
        chain through {{
            type filter hook forward priority filter
            {metadata and f"{metadata} drop"}
            iifname "{OUT}" goto inward
            oifname "{OUT}" goto outward
        }}
        chain inward {{
            oifname "{OUT}" drop
            ip saddr @subnets4 drop
            ip6 saddr @subnets6 drop
            ct state established,related accept
            ct status dnat accept
            ip daddr @routed4 accept
            ip6 daddr @routed6 accept
            drop
        }}
        chain outward {{
            ip daddr {{ {TRANSIT}, {_LINK_LOCAL} }} drop
            ip saddr @moving ct state new drop
            ip saddr @behind4 accept
            ip6 saddr @routed6 accept
            drop
        }}
        chain sources {{
            type nat hook postrouting priority srcnat
            ct status dnat snat ip to ip daddr map @masks
            iifname "{OUT}" accept
            oifname != "{OUT}" ct status & dnat == 0 accept
            snat ip to ip saddr map @to_floating
            {nat.hairpin and f"ct status dnat snat ip to {nat.hairpin}"}
            {nat.source and f"ip saddr != @outer snat ip to {nat.source}"}
        }}
        chain leaks {{
            type filter hook postrouting priority srcnat + 10
            oifname "{OUT}" ip saddr != @outer ip saddr != @routed4 drop
        }}
    """
    elements = {
        "to_fixed": _pairs({each.address: each.fixed_address for each in nat.floating}),
        "to_floating": _pairs(as_floating),
        "masks": _pairs(nat.masks),
        "marks": _pairs(nat.marks),
        "moving": frozenset(moving),
        "outer": frozenset({*nat.own, *floating}),
    }
    return Table(family="inet", name="quantum_router", body=body, elements=elements)


def edge_table(source: str) -> Table:
    """Each router has already given its guests' connections its address in `TRANSIT`.

    Only marked packets find the routes to projects' subnets, so one project reaches another's as
    the rest of the world does, through the external network's gateway.
    """
    body = f"""
        chain arriving {{
            type filter hook prerouting priority mangle
            iifname != "{OUT}" accept
            ip saddr {TRANSIT} drop
            ip daddr {TRANSIT} drop
            meta mark set {FROM_OUTSIDE}
        }}
        chain to_edge {{
            type filter hook input priority filter
            iif lo accept
            meta l4proto ipv6-icmp accept
            icmp type echo-request accept
            ct state established,related accept
            drop
        }}
        chain through {{
            type filter hook forward priority filter
            iifname "{OUT}" oifname "{OUT}" drop
        }}
        chain sources {{
            type nat hook postrouting priority srcnat
            {source and f"ip saddr {TRANSIT} snat ip to {source}"}
        }}
        chain leaks {{
            type filter hook postrouting priority srcnat + 10
            oifname != "{OUT}" accept
            meta nfproto ipv6 accept
            ip saddr != {TRANSIT} accept
            {source and f"icmp type destination-unreachable ip saddr set {source} accept"}
            drop
        }}
    """
    return Table(family="inet", name="quantum_edge", body=body)


def _ranges(name: str, cidrs: Iterable[str]) -> str:
    """A set for each IP version. nftables refuses ranges that overlap."""
    networks = [ip_network(cidr) for cidr in cidrs]
    versions = {
        4: ", ".join(
            map(str, collapse_addresses(n for n in networks if isinstance(n, IPv4Network)))
        ),
        6: ", ".join(
            map(str, collapse_addresses(n for n in networks if isinstance(n, IPv6Network)))
        ),
    }
    return "\n".join(
        f"set {name}{version} {{ type ipv{version}_addr; flags interval; "
        f"{listed and f'elements = {{ {listed} }};'} }}"
        for version, listed in versions.items()
    )


def _pairs(mapping: Mapping[str, object]) -> frozenset[str]:
    return frozenset(f"{key} : {value}" for key, value in mapping.items())
