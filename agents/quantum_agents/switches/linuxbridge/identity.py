"""The gate's part of a port's filter: whose addresses a frame may bear. Nothing here does I/O.

It hands each IP packet to the `Filter` under its port's mark, and drops those that come back with
that still on. So nothing passes if that table is missing, or br_netfilter does not call it.
"""

from collections.abc import Iterator
from ipaddress import ip_network

from quantum.model.filters import PortFilter
from quantum_agents.switches.linuxbridge.marks import CLEARED, UNJUDGED
from quantum_agents.switches.nftables import Element
from quantum_agents.switches.shield import PORT_GROUP

_FROM = "iifname . ether saddr"

# br_netfilter's own hooks have the priorities 0 and -1.
# A flooded copy that reached a bystander would have conntrack keep what the port itself refused.
RULES = f"""
    set filtered {{ type ifname; }}
    map marks {{ type ifname : mark; }}
    set receivers {{ type mark . ether_addr; }}
    set senders {{ type ifname . ether_addr . ether_addr; }}
    set addresses4 {{ type ifname . ether_addr . ipv4_addr; }}
    set addresses6 {{ type ifname . ether_addr . ipv6_addr; }}
    set prefixes4 {{ type ifname . ether_addr . ipv4_addr; flags interval; }}
    set prefixes6 {{ type ifname . ether_addr . ipv6_addr; flags interval; }}

    chain before_egress {{
        type filter hook prerouting priority -10
        iifname != @filtered accept
        {_FROM} != @sources drop
        meta protocol arp goto own_arp
        meta mark set iifname map @marks
        {_FROM} . ip saddr @addresses4 accept
        {_FROM} . ip6 saddr @addresses6 accept
        {_FROM} . ip saddr @prefixes4 accept
        {_FROM} . ip6 saddr @prefixes6 accept
        ip saddr 0.0.0.0 accept
        ip6 saddr :: accept
        drop
    }}
    chain own_arp {{
        arp htype 1 arp ptype ip arp hlen 6 arp plen 4 \
            {_FROM} . arp saddr ether @senders jump own_arp_address
        drop
    }}
    chain own_arp_address {{
        {_FROM} . arp saddr ip @addresses4 accept
        {_FROM} . arp saddr ip @prefixes4 accept
        arp saddr ip 0.0.0.0 accept
    }}
    chain after_egress {{
        type filter hook prerouting priority 10
        {UNJUDGED} iifname @filtered drop
    }}
    chain before_ingress {{
        type filter hook forward priority -10
        oifname @guests oifname . ether daddr != @sources jump bystander
        oifname @legs jump bystander
        oifname != @filtered accept
        ether type arp accept
        meta mark set oifname map @marks
    }}
    chain bystander {{
        meta mark set oifname map @networks meta mark . ether daddr @receivers drop
        meta mark set 0
    }}
    chain after_ingress {{
        type filter hook forward priority 10
        {UNJUDGED} oifname @filtered drop
        iifgroup {PORT_GROUP} meta mark set {CLEARED} accept
        oifgroup {PORT_GROUP} meta mark set {CLEARED}
    }}
    chain after_latch {{
        type filter hook forward priority 30
        meta mark {CLEARED} meta mark set 0
    }}
    chain filtered_to_host {{
        type filter hook input priority -10
        iifname @filtered drop
    }}
    chain host_to_filtered {{
        type filter hook output priority -10
        oifname @filtered drop
    }}
"""


def elements(device: str, network: int, mark: int, port: PortFilter) -> Iterator[Element]:
    name = f'"{device}"'
    yield "filtered", name
    yield "marks", f"{name} : {mark}"
    yield "receivers", f"{network} . {port.mac_address}"
    for source in port.sources:
        mac, prefix = source.mac_address, ip_network(source.prefix)
        yield "sources", f"{name} . {mac}"
        yield "senders", f"{name} . {mac} . {mac}"
        if prefix.num_addresses == 1:  # Adding to a set of ranges copies all of it.
            yield f"addresses{prefix.version}", f"{name} . {mac} . {prefix.network_address}"
        else:
            yield f"prefixes{prefix.version}", f"{name} . {mac} . {prefix}"
