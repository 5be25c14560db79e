"""What gateways survive, and what they leave behind."""

import re
import socket
import struct
from contextlib import ExitStack, suppress
from signal import SIGCONT, SIGKILL, SIGSTOP
from unittest.mock import patch

import pytest

from quantum.lab.probes import Capture, Stream, arp_replies, ping
from tests.lab import gateways
from tests.lab.gateways import (
    arrives,
    carries,
    connect,
    float_to,
    inside,
    namespaces,
    seen_as,
    wait_for_status,
)
from tests.support.dhcp import ask
from tests.support.waiting import wait_for


def gateway_files(host):
    return list(host.holder.proc.glob("root/run/quantum-gateways/*"))


def test_each_host_stands_alone_and_a_guest_takes_its_floating_ip_along(each_lab):
    lab, outside = each_lab, each_lab.outside
    host1, host2, host3 = lab.hosts
    front, back = lab.network("10.1.0.0/24", "2001:db8:1::/64"), lab.network("10.2.0.0/24")
    gateways.router(lab, front, back)
    web, db, doomed = lab.guest(front, host1), lab.guest(back, host3), lab.guest(front, host2)
    floating = float_to(lab, web.port_id)["floating_ip_address"]
    assert ping(doomed, outside.beyond)

    paths = [(outside, floating), (db, outside.beyond), (db, web.address)]
    with ExitStack() as stack:
        streams = [stack.enter_context(Stream(*path)) for path in paths]
        translated = connect(stack, db, outside, outside.beyond)
        host2.stop()
        lab.server.daemon.stop(SIGKILL)
        host1.agent.restart(SIGKILL)
        host3.agent.restart(SIGKILL)
        assert carries(*reversed(translated))
    assert [stream.lost for stream in streams] == [0, 0, 0]

    lab.server.start()
    gateway = web.run("ip", "neighbour", "show", "10.1.0.1").stdout.split()[4]
    with ExitStack() as stack:
        session = connect(stack, outside, web, floating)
        request = lab.api.request

        def speak_before_activating(method, path, *arguments, **options):
            """From its new host's address, the guest would have its session reset."""
            if path.endswith("/activate"):
                assert ping(web, "10.1.0.1")
                session[1].send(b"?")
                assert arrives(web, outside, outside.beyond) is None
            return request(method, path, *arguments, **options)

        stack.enter_context(patch.object(lab.api, "request", speak_before_activating))
        web.move(host3)
        assert session[0].recv(1) == b"?"
        assert carries(*session)
    wait_for(lambda: not namespaces(host1, "router"), "the router to leave the old host")
    assert seen_as(outside, web, floating) == outside.address
    assert seen_as(web, outside, outside.beyond) == floating
    assert gateway in web.run("ip", "neighbour", "show", "10.1.0.1").stdout


@pytest.mark.parametrize("mode", ["distributed", "single"])
def test_only_its_own_connections_end_with_a_floating_ip(each_lab, mode):
    lab, outside = each_lab, each_lab.outside
    network = lab.network("10.1.0.0/24")
    router = gateways.router(lab, network, mode=mode)
    old, new, other = (lab.guest(network, lab.hosts[0], static=True) for _ in range(3))
    wait_for_status(lab, "router", router, "ACTIVE")
    with ExitStack() as stack:
        unrelated = [connect(stack, guest, outside, outside.beyond) for guest in (old, new)]
        kept = float_to(lab, other.port_id)["floating_ip_address"]
        floating = float_to(lab, old.port_id)
        address = floating["floating_ip_address"]
        unrelated.append(connect(stack, outside, other, kept))
        inward = connect(stack, outside, old, address)
        outward = connect(stack, old, outside, outside.beyond)
        sender, *receivers = (
            stack.enter_context(place.socket(socket.AF_INET, socket.SOCK_DGRAM))
            for place in (outside, old, new)
        )
        for receiver in receivers:
            receiver.bind(("", 5000))
            receiver.settimeout(0.1)

        def flows_to(receiver):
            sender.sendto(b"?", (address, 5000))
            with suppress(TimeoutError):
                return receiver.recv(1)

        wait_for(lambda: flows_to(receivers[0]), "the first guest to get the stream")
        if mode == "distributed":  # It must also do for a change that the agent sleeps through.
            old.host.agent.stop(SIGKILL)
        lab.api.update("floatingip", floating["id"], port_id=None)
        old.host.agent.start()
        wait_for(lambda: not flows_to(receivers[0]), "the stream to stop")
        float_to(lab, new.port_id, floating)
        wait_for(lambda: flows_to(receivers[1]), "the second guest to get the same stream")

        for from_outside, in_guest in (inward, reversed(outward)):
            from_outside.send(b"?")
            in_guest.settimeout(0.1)
            with pytest.raises(TimeoutError):
                in_guest.recv(1)
        assert all(carries(*reversed(ends)) for ends in unrelated)


def test_a_floating_ip_ends_with_one_owner_though_its_old_host_was_cut_off(lab):
    outside, (stale, fresh) = lab.outside, lab.hosts
    network = lab.network("10.1.0.0/24", subnet={"enable_dhcp": False})
    gateways.router(lab, network)
    old, new = (lab.guest(network, host) for host in lab.hosts)
    floating = float_to(lab, old.port_id)
    address, sender = floating["floating_ip_address"], outside.address
    (stale_mac,) = arp_replies(outside, address, sender)

    def believed():
        return outside.run("ip", "neighbour", "show", address).stdout.split()[4]

    with ExitStack() as heal:
        server = lab.server.address
        rules = f"""table ip cut {{
            chain in {{ type filter hook input priority 0; ip saddr {server} drop; }}
            chain out {{ type filter hook output priority 0; ip daddr {server} drop; }}
        }}"""
        stale.run("nft", rules)
        heal.callback(stale.run, "nft", "delete table ip cut")
        assert seen_as(outside, old, address) == sender
        float_to(lab, new.port_id, floating)
        assert seen_as(outside, new, address) == sender
        (fresh_mac,) = set(arp_replies(outside, address, sender)) - {stale_mac}

        # The old host sleeps through the move, and wakes with only its saved state.
        stale.agent.stop(SIGKILL)
        stale.run("ip", "route", "add", "unreachable", server)
        heal.callback(stale.run, "ip", "route", "del", "unreachable", server)
        logged = stale.agent.log.stat().st_size
        with Capture(outside, "eth0") as frames:
            stale.agent.start()
            inside(stale, *namespaces(stale, "router"), "nft", "flush", "ruleset")
            wait_for(lambda: "Repairing" in stale.agent.log.read_text()[logged:], "an audit")
        claims = [
            f for f in frames if f.ethertype == 0x0806 and f.payload[14:18] == f.payload[24:28]
        ]
        assert stale_mac not in {frame.source for frame in claims}

        # As if it had won a race to answer.
        outside.ip(f"neighbour replace {address} dev eth0 lladdr {stale_mac} nud reachable")
        logged = fresh.agent.log.stat().st_size
    wait_for(lambda: "Announcing" in fresh.agent.log.read_text()[logged:], "word of the sync")
    wait_for(lambda: believed() == fresh_mac, "the new host to announce it again")
    assert arp_replies(outside, address, sender) == [fresh_mac]
    assert seen_as(outside, new, address) == sender


def test_the_hosts_own_firewall_and_ipv6_route_are_left_alone(each_lab):
    lab, outside, host = each_lab, each_lab.outside, each_lab.hosts[0]

    def has_route_once_advertised(lifetime):
        with lab.server.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as raw:
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
            raw.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
            with suppress(OSError):  # Its link-local address may still be on trial.
                raw.sendto(struct.pack("!B5xH8x", 134, lifetime), ("ff02::1", 0))
        return has_route()

    def has_route():
        return "proto ra" in host.run("ip", "-6", "route", "show", "default").stdout

    setting = "net.bridge.bridge-nf-call-iptables"
    with ExitStack() as undo:
        undo.callback(has_route_once_advertised, 0)
        wait_for(lambda: has_route_once_advertised(600), "the host to learn its default route")
        network = lab.network("10.1.0.0/24", "2001:db8:1::/64")
        router = gateways.router(lab, network)
        one, other = (lab.guest(network, host, static=True) for _ in range(2))
        floating = {g: float_to(lab, g.port_id)["floating_ip_address"] for g in (one, other)}
        assert ping(one, gateways.ipv6(other))
        assert has_route()

        undo.callback(host.run, "sysctl", f"{setting}={host.run('sysctl', '-n', setting).stdout}")
        for bridges_are_filtered in (1, 0):
            host.run("sysctl", f"{setting}={bridges_are_filtered}")
            for guest, address in floating.items():
                with Capture(guest, "eth0", entering=True) as frames:
                    assert ping(one, address)
                    assert seen_as(one, guest, address) == floating[one]
                sources = {
                    socket.inet_ntoa(f.payload[12:16]) for f in frames if f.ethertype == 0x800
                }
                assert (floating[one] in sources, one.address in sources) == (True, False)

        # The host itself forwards nothing, so a policy like Docker's concerns only its bridges.
        host.run("nft", "table ip other { chain c { type filter hook forward priority 0; }; }")
        undo.callback(host.run, "nft", "delete table ip other")
        host.run("nft", "chain ip other c { policy drop; }")
        host.run("sysctl", f"{setting}=1")
        if lab.switch == "linuxbridge":
            assert arrives(one, outside, outside.beyond) is None
            host.run("nft", 'add rule ip other c iifname "qb*" accept')  # As the agent advises.
        assert seen_as(one, outside, outside.beyond) == floating[one]
        assert seen_as(outside, other, floating[other]) == outside.address
        assert seen_as(one, other, floating[other]) == floating[one]

        listing = (f"quantum-router-{router['id']}", "nft", "list", "ruleset")
        assert f"{floating[one]} :" in inside(host, *listing)
        one.remove()  # What the two shared stays with the other.
        wait_for(lambda: f"{floating[one]} :" not in inside(host, *listing), "its own rules to go")
        assert seen_as(other, outside, outside.beyond) == floating[other]
        assert seen_as(outside, other, floating[other]) == outside.address
        assert wait_for(lambda: ask(other, other.mac, seconds=1))[0].address == other.address


def test_damage_is_mended_and_nothing_is_left_behind(each_lab):
    lab, outside, host = each_lab, each_lab.outside, each_lab.hosts[0]

    def belongings():
        sysctls = ["net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"]
        return (
            [*namespaces(host, "router"), *namespaces(host, "edge")],
            [line for line in host.run("ip", "-br", "link").stdout.split() if line[:2] == "ql"],
            gateway_files(host),
            host.run("sysctl", "-n", *sysctls).stdout,
        )

    wait_for(lambda: not any(belongings()[:3]), "earlier tests' routers to go")
    before, logged = belongings(), host.agent.log.stat().st_size

    def repairs():
        return re.findall(r"Repairing the namespace (\S+):", host.agent.log.read_text()[logged:])

    harms = [
        ["nft", "flush", "ruleset"],
        ["ip", "address", "flush", "scope", "global", "type", "bridge"],
        ["ip", "link", "del", "out"],
        None,
    ]
    guests, routers = [], []
    for _ in harms:
        network = lab.network("10.1.0.0/24", subnet={"enable_dhcp": False})
        routers.append(gateways.router(lab, network))
        guests.append(lab.guest(network, host))
    floating = [float_to(lab, guest.port_id)["floating_ip_address"] for guest in guests]
    assert belongings()[3] == before[3]
    assert len(namespaces(host, "edge")) == 1

    names = [f"quantum-router-{router['id']}" for router in routers]
    names += namespaces(host, "edge")
    assert not repairs()
    host.agent.signal(SIGSTOP)
    for name, harm in zip(names, [*harms, ["ip", "route", "flush", "all"]], strict=True):
        inside(host, name, *harm) if harm else host.run("ip", "netns", "del", name)
    host.agent.signal(SIGCONT)

    wait_for(lambda: set(repairs()) == set(names), "each repair to be logged")
    for guest, address in zip(guests, floating, strict=True):
        wait_for(lambda g=guest, a=address: arrives(outside, g, a), f"{address} to work again")
        assert seen_as(guest, outside, outside.beyond) == address
        assert gateways.instance_id(guest) == guest.name

    host.run("ip", "netns", "del", names[-1])
    wait_for(lambda: repairs().count(names[-1]) == 2, "the edge to be made again")
    assert all(ping(guest, outside.beyond) for guest in guests)

    inside(host, names[0], "nft", "flush", "ruleset")
    for guest in guests:
        guest.remove()
    wait_for(lambda: belongings() == before, "the host to be as it began")


def hosts_of(lab, router):
    name = f"quantum-router-{router['id']}"
    return [host for host in lab.hosts if host.running and name in namespaces(host, "router")]


def test_a_guest_with_two_nics_outlives_either_gateway(each_lab):
    lab, outside = each_lab, each_lab.outside
    networks = [lab.network("10.1.0.0/24"), lab.network("10.2.0.0/24")]
    routers = [gateways.router(lab, network, mode="single") for network in networks]
    ports = [lab.port(networks[0]), lab.port(networks[1], preferred_gateway=True)]
    for port in ports:
        lab.api.update("port", port["id"], device_id="twin")
    guest = lab.guest(ports, lab.hosts[0], "twin")
    floating = [float_to(lab, port["id"])["floating_ip_address"] for port in ports]
    (spare,), (preferred,) = (hosts_of(lab, router) for router in routers)
    assert seen_as(guest, outside, outside.beyond) == floating[1]
    assert gateways.instance_id(guest) == "twin"

    spare.stop()
    assert seen_as(guest, outside, outside.beyond, "eth1") == floating[1]
    spare.start()
    preferred.stop()
    assert arrives(guest, outside, outside.beyond) is None
    assert ping(guest, "10.1.0.1")
    assert seen_as(guest, outside, outside.beyond, "eth0") == floating[0]


def test_a_single_router_survives_a_reboot_and_moves_when_its_host_dies(new_lab):
    lab = new_lab(
        switch="linuxbridge",
        hosts=3,
        network_hosts=["host2", "host3"],
        server_config={"server": {"agent_down_seconds": 3}},
    )
    outside, network = lab.outside, lab.network("10.1.0.0/24", subnet={"enable_dhcp": False})
    router = gateways.router(lab, network, mode="single")
    guest = lab.guest(network, lab.hosts[0])
    floating = float_to(lab, guest.port_id)["floating_ip_address"]
    (first,) = hosts_of(lab, router)

    lab.server.daemon.stop(SIGKILL)
    first.reboot()
    assert ping(outside, floating)

    first.stop()
    lab.server.start()
    wait_for(lambda: hosts_of(lab, router), "the router to move")
    assert ping(outside, floating)

    first.start()
    wait_for(lambda: not gateway_files(first), "the old host to let go")
    assert first not in hosts_of(lab, router)
    assert seen_as(guest, outside, outside.beyond) == floating
