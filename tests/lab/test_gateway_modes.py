"""In every mode a guest reaches outside and its metadata, and is reached at its floating IP."""

import re
import socket
import struct
from itertools import permutations

import pytest

from quantum.lab.probes import Capture, ping
from tests.lab import gateways
from tests.lab.gateways import (
    MODES,
    arrives,
    attach,
    edge_addresses,
    float_to,
    inside,
    instance_id,
    ipv6,
    namespaces,
    seen_as,
    source_address,
    wait_for_status,
)
from tests.support.waiting import wait_for

SLAAC = {"ipv6_ra_mode": "slaac", "ipv6_address_mode": "slaac"}


def claimed(host):
    """The addresses that its routers and edges answer for."""
    show = "ip -all netns exec sh -c 'ip -4 -brief address; ip neighbour show proxy'"
    return re.findall(r"[\d.]{7,}", host.run("sh", "-c", show, check=False).stdout)


def address_of(floating):
    return floating["floating_ip_address"]


@pytest.mark.parametrize("mode", MODES)
def test_a_router_serves_guests_on_every_host_and_on_the_trunk(each_lab, mode):
    lab, outside = each_lab, each_lab.outside
    host1, host2, _ = lab.hosts
    front = lab.trunk_network("10.1.0.0/24", "2001:db8:1::/64", subnet=SLAAC)
    back = lab.network("10.2.0.0/24", "2001:db8:2::/64")
    router = gateways.router(lab, front, back, mode=mode)
    wait_for_status(lab, "router", router, "ACTIVE")
    web, db = lab.guest(front, host1), lab.guest(back, host2)
    neighbour, wired = lab.guest(front, host1), lab.trunk_guest(front)

    for guest in (web, db, wired):
        assert ping(guest, outside.beyond)
        assert instance_id(guest) == guest.name
    for guest in (web, db):
        assert seen_as(guest, outside, outside.beyond) == source_address(lab, router, guest.host)
    for one, other in permutations((web, db, wired), 2):
        assert seen_as(one, other, other.address) == one.address

    floating = {guest: address_of(float_to(lab, guest.port_id)) for guest in (web, db, wired)}
    for guest, address in floating.items():
        assert seen_as(outside, guest, address) == outside.address
        assert seen_as(guest, outside, outside.beyond) == address
        assert ping(guest, address)
        for other in floating:
            assert seen_as(guest, other, floating[other]) == address
    assert seen_as(neighbour, web, floating[web]) == source_address(lab, router, host1)

    # A packet that is too big for a tunnel is refused aloud, so that the sender learns.
    def passes_or_is_refused():
        full = ["ping", "-nqc1", "-w1", "-Mdo", "-s1472", floating[db]]
        if outside.run(*full, check=False).returncode == 0:
            return True
        return f"mtu {back['mtu']}" in outside.run("ip", "route", "get", floating[db]).stdout

    wait_for(passes_or_is_refused, "a reply, or word of the MTU")

    # IPv6 is routed. Any one host of a distributed router can take in for all.
    owner = "floatingip_agent_gateway" if mode == "distributed" else "router_gateway"
    port = lab.api.list("port", device_owner=f"network:{owner}")[0]
    way4, way6 = sorted((ip["ip_address"] for ip in port["fixed_ips"]), key=lambda ip: ":" in ip)
    outside.ip(f"route add 2001:db8::/32 via {way6}", f"route add 10.0.0.0/8 via {way4}")
    for guest in (web, db, wired):
        assert ping(guest, outside.beyond6)
        assert seen_as(guest, outside, outside.beyond6) == ipv6(guest)
        assert seen_as(outside, guest, ipv6(guest)) == outside.address6
    assert seen_as(wired, db, ipv6(db)) == ipv6(wired)

    # What must not get through.
    assert arrives(outside, web, floating[web], seconds=10) == outside.address
    assert arrives(outside, web, web.address) is None
    assert arrives(outside, web, floating[web], posing_as=db.address) is None
    assert arrives(neighbour, outside, outside.beyond, posing_as="192.0.2.9") is None
    with Capture(outside, "eth0") as frames:
        with neighbour.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP) as raw:
            raw.sendto(b"\0\0\xff\xff\0\0\0\0", (outside.beyond, 0))  # A reply to nothing.
        assert ping(neighbour, outside.beyond)
    sources = {socket.inet_ntoa(f.payload[12:16]) for f in frames if f.ethertype == 0x0800}
    assert source_address(lab, router, host1) in sources
    assert neighbour.address not in sources

    if mode != "ha":  # Another network host takes the trunk's guest over.
        homes = lab.api.request("GET", f"/routers/{router['id']}/l3-agents", reply=dict)["agents"]
        (old,) = (agent for agent in homes if agent["router_central"])
        assert floating[wired] in claimed(lab.host(old["host"]))
        path = f"/agents/{old['id']}/l3-routers/{router['id']}"
        lab.api.request("DELETE", path, reply=type(None))
        wait_for(lambda: floating[wired] not in claimed(lab.host(old["host"])), "it to let go")
        assert ping(outside, floating[wired])
        assert seen_as(wired, outside, outside.beyond) == floating[wired]


@pytest.mark.parametrize("mode", ["single", "distributed"], ids=["hardware", "hybrid"])
def test_floating_ips_work_beside_a_gateway_that_is_not_ours(each_lab, mode):
    lab, outside = each_lab, each_lab.outside
    network = lab.trunk_network("10.1.0.0/24")
    hardware = lab.hardware_gateway(network)
    router = gateways.router(lab, mode=mode)
    attach(lab, router, port_id=lab.port(network)["id"])
    web, wired = lab.guest(network, lab.hosts[0]), lab.trunk_guest(network)
    floating = {guest: address_of(float_to(lab, guest.port_id)) for guest in (web, wired)}
    own = lab.api.list("port", device_id=router["id"], network_id=network["id"])[0]["fixed_ips"]

    with Capture(web, "eth0") as frames:
        for guest in (web, wired):
            assert guest.eth0.lease()["router"] == "10.1.0.1"
            assert seen_as(guest, outside, outside.beyond) == hardware.interfaces[1].addresses[0]
            assert instance_id(guest) == guest.name
        assert seen_as(outside, web, floating[web]) == outside.address
        assert seen_as(outside, wired, floating[wired]) == gateways.ipv4(own)
        assert seen_as(web, web, floating[web]) == floating[web]
        assert seen_as(web, wired, wired.address) == web.address
    redirects = [f for f in frames if (f.ethertype, f.payload[9], f.payload[20]) == (0x0800, 1, 5)]
    assert not redirects
    assert bool(namespaces(lab.hosts[0], "router")) == (mode == "distributed")

    hardware.stop()
    assert seen_as(outside, web, floating[web]) == outside.address


def test_a_router_joins_two_clusters(each_lab):
    lab, api = each_lab, each_lab.api
    kind = "vlan" if lab.vlans else "vxlan"
    network = lab.network(mtu=1450, **{"provider:plugin": "cluster", "provider:network_type": kind})
    on = {"network_id": network["id"]}
    segments = [
        api.update("segment", api.list("segment", on)[0]["id"], name="east"),
        api.create("segment", on, name="west", network_type=kind),
    ]
    for n, (segment, host) in enumerate(zip(segments, lab.hosts, strict=False), 1):
        api.update("cluster", segment["name"], hosts=[host.name])
        api.create("subnet", on, segment_id=segment["id"], cidr=f"10.{n}.0.0/24", ip_version=4)
    east, west = (lab.guest(network, host) for host in lab.hosts[:2])
    assert (east.address, west.address) == ("10.1.0.2", "10.2.0.2")
    router = gateways.router(lab, api.get("network", network["id"]))

    for mode in ("distributed", "single"):
        api.update("router", router["id"], admin_state_up=False)
        api.update("router", router["id"], MODES[mode])
        api.update("router", router["id"], admin_state_up=True)
        here = mode == "distributed"
        wait_for(lambda here=here: bool(namespaces(lab.hosts[0], "router")) == here, mode)
        for one, other in permutations((east, west)):
            assert ping(one, other.address)
            assert seen_as(one, other, other.address) == one.address
            assert ping(one, lab.outside.beyond)


def test_projects_with_one_cidr_meet_only_at_their_floating_ips(each_lab):
    lab, outside = each_lab, each_lab.outside
    host1, host2, _ = lab.hosts
    guests = []
    for project, last in (("red", 7), ("blue", 8)):
        network = lab.network("10.1.0.0/24", project_id=project, subnet={"project_id": project})
        router = gateways.router(lab, network, project_id=project)
        lab.allow(project_id=project)
        for host, address in ((host1, "10.1.0.5"), (host2, f"10.1.0.{last}")):
            port = lab.port(network, project_id=project, fixed_ips=[{"ip_address": address}])
            guests.append(lab.guest(port, host, static=True))
        wait_for_status(lab, "router", router, "ACTIVE")
    red, far_red, blue, far_blue = guests
    edges = edge_addresses(lab)
    assert len(lab.api.list("port", network_id=lab.public()["id"])) == len(edges) <= len(lab.hosts)

    for guest in guests:
        assert seen_as(guest, outside, outside.beyond) == edges[guest.host.name]
    floating = address_of(float_to(lab, blue.port_id, project_id="blue"))
    assert seen_as(red, blue, floating) == edges["host1"]
    assert seen_as(far_red, blue, floating) == edges["host2"]
    assert seen_as(blue, red, address_of(float_to(lab, red.port_id, project_id="red"))) == floating
    assert arrives(red, far_red, far_red.address, seconds=10) == red.address
    assert arrives(far_red, blue, blue.address) is None
    red.ip(f"route add {far_blue.address} via 10.1.0.1")
    assert arrives(red, far_blue, far_blue.address) is None

    # Nothing that listens in a router or an edge can be reached, by any of its addresses.
    for name in (*namespaces(host1, "edge"), *namespaces(host1, "router")):
        words = inside(host1, name, "ip", "-4", "-brief", "address", "show", "scope", "global")
        place = gateways.Namespace(host1, name)
        for address in {word.split("/")[0] for word in words.split() if "/" in word}:
            assert arrives(place, place, "127.0.0.1", seconds=10)
            if address != gateways.METADATA_ADDRESS:
                assert arrives(red, place, address, seconds=0.05) is None
    assert ping(red, "10.1.0.1")
    assert ping(red, edges["host1"])


@pytest.mark.parametrize("mode", ["distributed", "single"])
def test_a_routers_settings_show_in_its_packets(each_lab, mode):
    lab, outside = each_lab, each_lab.outside
    host1, host2, _ = lab.hosts
    logged = {host.agent.log: host.agent.log.stat().st_size for host in lab.hosts}
    network = lab.network("10.1.0.0/24", "10.2.0.0/24")
    router = gateways.router(lab, network, mode=mode, snat=False)
    near, far = (
        lab.guest(lab.port(network, fixed_ips=[{"ip_address": address}]), host, static=True)
        for address, host in (("10.1.0.9", host1), ("10.2.0.9", host2))
    )
    wait_for_status(lab, "router", router, "ACTIVE")
    assert seen_as(near, far, far.address) == near.address

    outside.ip(f"route add 10.0.0.0/8 via {source_address(lab, router, host1)}")
    for guest in (near, far):
        assert seen_as(guest, outside, outside.beyond) == guest.address
        assert seen_as(outside, guest, guest.address) == outside.address

    pairs = [{"ip_address": "10.3.0.0/24"}, {"ip_address": "10.2.0.10"}]
    lab.api.update("port", far.port_id, allowed_address_pairs=pairs)
    far.ip("address add 10.3.0.1/32 dev lo")
    far.ip("address add 10.2.0.10/24 dev eth0")
    routes = [{"destination": "10.3.0.0/24", "nexthop": hop} for hop in ("10.2.0.10", far.address)]
    lab.api.update("router", router["id"], routes=routes)
    assert ping(near, "10.3.0.1")
    shown = (inside(h, n, "ip", "route") for h in lab.hosts for n in namespaces(h, "router"))
    assert any(text.count("nexthop via 10.2.0.") == 2 for text in shown)
    lab.api.update("router", router["id"], routes=[])
    wait_for(lambda: not arrives(near, far, "10.3.0.1"), "the route to go")

    gateway = {"network_id": lab.public()["id"], "enable_snat": True}
    lab.api.update("router", router["id"], external_gateway_info=gateway)
    translated = source_address(lab, router, host1)
    wait_for(lambda: arrives(near, outside, outside.beyond) == translated, "SNAT")
    assert arrives(outside, near, near.address) is None

    lab.api.update("router", router["id"], admin_state_up=False)
    wait_for(lambda: not arrives(near, far, far.address), "the router to stop")
    lab.api.update("router", router["id"], admin_state_up=True)
    assert ping(near, far.address)
    assert ping(near, outside.beyond)

    lab.api.update("router", router["id"], external_gateway_info={})
    wait_for(lambda: not arrives(near, outside, outside.beyond), "the gateway to go")
    assert ping(near, far.address)
    assert not [log for log, start in logged.items() if "Repairing" in log.read_text()[start:]]


def test_a_router_advertises_each_ipv6_mode(lab):
    flags = {"slaac": (0, 0, 1), "dhcpv6-stateless": (0, 1, 1), "dhcpv6-stateful": (1, 1, 0)}
    networks = [
        lab.network(f"2001:db8:{n}::/64", subnet={"ipv6_ra_mode": mode, "ipv6_address_mode": mode})
        for n, mode in enumerate(flags, 1)
    ]
    guest = lab.guest(networks, lab.hosts[0], static=True)
    router = gateways.router(lab, *networks)
    wait_for_status(lab, "router", router, "ACTIVE")

    def advertised(device):
        """The managed, other and autonomous flags of one that offers a default route."""
        index = guest.call(socket.if_nametoindex, device)
        with guest.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as raw:
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
            raw.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
            raw.settimeout(10)
            raw.sendto(bytes([133]) + bytes(7), ("ff02::2", 0))
            for _ in range(100):
                message, (*_, heard_on) = raw.recvfrom(1500)  # Some came before it was bound.
                kind, bits, lifetime = struct.unpack_from("!B4xBH", message)
                if kind == 134 and lifetime and heard_on == index:
                    assert message[16] == 3, "the prefix comes first"
                    return bits >> 7, bits >> 6 & 1, message[19] >> 6 & 1
        return None

    assert [advertised(nic.name) for nic in guest.interfaces] == list(flags.values())
