"""Security groups and anti-spoofing, as guests meet them on each switch."""

import os
import signal
import socket
from contextlib import ExitStack, closing, suppress

import pytest
from msgspec.structs import replace

from quantum.lab.probes import Stream, connect, ping, tcp
from quantum.lab.processes import wait_until
from quantum.model.filters import ICMP, ICMPV6, TCP, UDP, link_local
from quantum.model.resources import tap_name
from quantum.model.verdicts import Packet
from tests.agent.devices import Nic, Tap, links
from tests.lab.test_metadata import identity
from tests.support.packets import arrivals, deliver, encode, extended, fragments
from tests.support.waiting import wait_for

STATIC = {"enable_dhcp": False}


@pytest.fixture
def lab(each_lab):
    return each_lab


@pytest.fixture
def undo(lab):
    with ExitStack() as stack:
        yield stack


def group(lab):
    """A new one lets everything out, and nothing in."""
    return lab.api.create("security_group", name="test")["id"]


def allow(lab, group_id, protocol=None, port=None, **fields):
    ports = {"port_range_min": port, "port_range_max": port}
    rule = {"security_group_id": group_id, "direction": "ingress", "protocol": protocol, **ports}
    return lab.api.create("security_group_rule", rule | fields)["id"]


def boot(lab, network, host, *groups, static=True, **fields):
    port = lab.port(network, host, security_groups=list(groups), **fields)
    return lab.guest(port, host, static=static)


def raw(undo, guest):
    nic = undo.enter_context(closing(Nic(guest)))
    nic.mac = guest.mac
    return nic


class Session:
    """A TCP connection that stays open."""

    def __init__(self, undo, client, server, port, address=None):
        with server.socket(socket.AF_INET) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.settimeout(10)
            listener.bind(("", port))
            listener.listen()
            self._client = undo.enter_context(connect(client, (address or server.address, port)))
            self._server = undo.enter_context(listener.accept()[0])

    def works(self, size=8, *, server_first=False):
        """Whether data gets there and back."""
        ends = (self._server, self._client) if server_first else (self._client, self._server)
        return all(_carries(*way, size, 30) for way in (ends, ends[::-1]))

    def stops(self):
        ends = self._client, self._server
        return wait_until(lambda: not any(_carries(*w, 8, 0.3) for w in (ends, ends[::-1])), 30)


def _carries(sender, receiver, size, seconds):
    receiver.settimeout(seconds)
    with suppress(TimeoutError):
        for _ in range(0, size, 8192):
            sender.sendall(sent := os.urandom(min(size, 8192)))
            heard = b""
            while sent not in heard:
                heard += receiver.recv(1 << 16)
        return True
    return False


def test_a_guest_cannot_be_another_and_what_it_needs_goes_on_working(lab, undo):
    here, there, _ = lab.hosts
    modes = {"ipv6_address_mode": "dhcpv6-stateful", "ipv6_ra_mode": "dhcpv6-stateful"}
    network = lab.network("10.0.0.0/24", "fd00::/64", subnet=modes)
    lab.router(network)
    own = group(lab)
    guest = boot(lab, network, here, own, static=False)
    near, far = (boot(lab, network, h, port_security_enabled=False) for h in (here, there))
    (four, six), (other4, other6) = (sorted(each.addresses) for each in (guest, near))

    v4 = Packet(source_mac=guest.mac, source=four, destination="10.0.0.250")
    v6 = Packet(source_mac=guest.mac, source=six, destination="fd00::fff0")
    udp4, udp6 = (replace(p, protocol=UDP, source_port=9, destination_port=9) for p in (v4, v6))
    arp, icmp4 = replace(v4, kind="arp"), replace(v4, protocol=ICMP, icmp_type=8)
    icmp6 = replace(v6, protocol=ICMPV6, icmp_type=128)
    asks = replace(icmp6, icmp_type=135, target="fd00::fff0", named_mac=guest.mac)
    tells = replace(icmp6, icmp_type=136, target=six, named_mac=guest.mac)
    advertisement = replace(icmp6, source=link_local(guest.mac), icmp_type=134)
    honest = {
        "UDP": udp4,
        "UDP over IPv6": udp6,
        "ARP": arp,
        "an ARP probe": replace(arp, source="0.0.0.0"),
        "ping": icmp4,
        "ping from its link-local address": replace(advertisement, icmp_type=128),
        "a solicitation": asks,
        "duplicate address detection": replace(asks, source="::", named_mac=""),
        "a neighbour advertisement": tells,
    }
    forged = {
        "another's MAC": replace(udp4, source_mac=far.mac),
        "an unknown MAC": replace(udp6, source_mac="02:00:00:00:99:99"),
        "another's address": replace(udp4, source=other4),
        "another's IPv6 address": replace(udp6, source=other6),
        "another's link-local address": replace(udp6, source=link_local(near.mac)),
        "no address": replace(udp4, source="0.0.0.0"),
        "no IPv6 address": replace(udp6, source="::"),
        "ARP for another's address": replace(arp, source=other4),
        "ARP with another's MAC": replace(arp, named_mac=near.mac),
        "a solicitation with another's MAC": replace(asks, named_mac=near.mac),
        "an advertisement for another's address": replace(tells, target=other6),
        "an advertisement with another's MAC": replace(tells, named_mac=near.mac),
        "a DHCP answer": replace(udp4, source_port=67, destination_port=68),
        "a DHCP answer from another port": replace(udp4, destination_port=68),
        "a DHCPv6 answer": replace(udp6, source_port=547, destination_port=546),
        "a router advertisement": advertisement,
        "an IPv4 router advertisement": replace(icmp4, icmp_type=9),
        "a redirect": replace(icmp4, icmp_type=5),
        "an IPv6 redirect": replace(advertisement, icmp_type=137),
        "another protocol": replace(v4, kind="other"),
    }
    mine, tried = raw(undo, guest), forged | honest
    for ear in (raw(undo, near), raw(undo, far)):
        arrived = zip(tried, arrivals(mine, ear, list(tried.values())), strict=True)
        assert {name for name, passed in arrived if passed} == set(honest)
        mark = os.urandom(8)
        tags = ([(0x8100, 0)], [(0x8100, 100)], [(0x88A8, 1), (0x8100, 100)])
        hidden = [encode(udp4, mark, ear.mac, each) for each in tags]
        hidden += fragments(advertisement, mark, ear.mac, 8)
        hidden += fragments(forged["a DHCP answer"], mark, ear.mac, 8)
        for name in ("a router advertisement", "a DHCPv6 answer"):
            rows = ([0], [43], [44], [51], [60, 51], [60, 44, 60], [60] * 20, [60] * 150)
            hidden += (extended(forged[name], mark, ear.mac, row) for row in rows)
        assert mark not in deliver(mine, ear, hidden)
        for row in ([0], [43, 60], [51]):
            mark = os.urandom(8)
            assert mark in deliver(mine, ear, [extended(udp6, mark, ear.mac, row)])

    assert guest.eth0.renew(4)
    assert guest.eth0.renew(6)
    assert ping(guest, other6)
    assert identity(guest)
    floating = lab.floating_ip(guest)
    assert tcp(guest, lab.outside, lab.outside.beyond)
    assert not ping(lab.outside, floating, seconds=1)
    allow(lab, own, "tcp", remote_ip_prefix=f"{lab.outside.address}/32")
    assert tcp(lab.outside, guest, floating)
    assert not tcp(near, guest, four, seconds=0.3)

    lab.api.update("port", guest.port_id, security_groups=[])
    wait_for(lambda: not ping(guest, other4, seconds=1), "a port with no group to be shut")
    assert guest.eth0.renew(4)
    assert identity(guest)


def test_a_guest_cannot_reach_its_hosts_own_services(lab, undo):
    host = lab.hosts[0]
    network = lab.network("10.0.0.0/24", subnet=STATIC)
    guest, peer = (boot(lab, network, host, group(lab)) for _ in range(2))
    service = undo.enter_context(host.socket(socket.AF_INET, socket.SOCK_DGRAM))
    service.bind(("", 9999))
    service.settimeout(10)
    to_host = Packet(
        source_mac=guest.mac,
        source=guest.address,
        protocol=UDP,
        source_port=9,
        destination_port=9999,
    )
    macs = {link["address"] for link in links(host).values() if "address" in link}
    frames = [
        encode(replace(to_host, destination=address), b"a guest!", mac)
        for mac in (*macs, "ff:ff:ff:ff:ff:ff")
        for address in (host.address, "255.255.255.255", "224.0.0.1")
    ]
    deliver(raw(undo, guest), raw(undo, peer), frames)
    with lab.server.socket(socket.AF_INET, socket.SOCK_DGRAM) as rightful:
        rightful.sendto(b"the server", (host.address, 9999))
    assert service.recv(100) == b"the server"


def test_a_virtual_address_moves_between_two_guests(lab):
    network = lab.network("10.0.0.0/24", subnet=STATIC)
    shared, address = group(lab), "10.0.0.200"
    allow(lab, shared, remote_group_id=shared)
    pairs = {"allowed_address_pairs": [{"ip_address": address}]}
    first, second = (boot(lab, network, host, shared, **pairs) for host in lab.hosts[:2])
    client, thief = (boot(lab, network, host, shared) for host in lab.hosts[:2])

    def claim(guest):
        guest.ip(f"address add {address}/32 dev eth0")
        guest.run("busybox", "arping", "-Uq", "-c1", "-w0", "-I", "eth0", address, check=False)

    claim(first)
    assert tcp(client, first, address)
    first.ip(f"address del {address}/32 dev eth0")
    claim(second)
    assert tcp(client, second, address)
    claim(thief)
    assert tcp(client, second, address)
    lab.api.update("port", second.port_id, allowed_address_pairs=[])
    wait_for(lambda: not ping(client, address, seconds=1), "the address to be withdrawn")
    assert ping(client, second.address)


@pytest.mark.parametrize("host", [0, 1], ids=["one host", "two hosts"])
def test_a_revoked_rule_or_membership_ends_its_connections_and_no_others(lab, undo, host):
    network = lab.network("10.0.0.0/24", subnet=STATIC)
    servers, friends, others = (group(lab) for _ in range(3))
    ssh = allow(lab, servers, "tcp", 22)
    allow(lab, servers, "tcp", 80)
    allow(lab, servers, "tcp", 5432, remote_group_id=friends)
    allow(lab, servers, "icmp")
    client = boot(lab, network, lab.hosts[host], friends, others)
    server = boot(lab, network, lab.hosts[0], servers)
    shell, web, database = (Session(undo, client, server, port) for port in (22, 80, 5432))
    assert all(each.works() for each in (shell, web, database))
    assert not ping(server, client.address, seconds=1)
    assert "4008 bytes" in client.run("ping", "-nc1", "-w9", "-s4000", server.address).stdout

    with Stream(client, server.address) as stream:
        lab.api.delete("security_group_rule", ssh)
        assert shell.stops()
        assert database.works()
        lab.api.update("port", client.port_id, security_groups=[others])
        assert database.stops()
        server.host.agent.restart(signal.SIGKILL)
        boot(lab, network, server.host, servers).remove()  # It shares the server's rules.
        assert web.works()
    assert stream.lost == 0
    assert shell.stops()


def test_members_ranges_come_and_go_under_as_many_rules_as_a_project_may_have(lab, undo):
    network = lab.network("10.0.0.0/24", subnet=STATIC)
    servers, friends = group(lab), group(lab)
    rule = {"security_group_id": servers, "direction": "ingress", "remote_group_id": friends}
    rules = [
        rule | {"protocol": "udp", "port_range_min": n, "port_range_max": n} for n in range(1, 951)
    ]
    lab.api.request("POST", "/security-group-rules", {"security_group_rules": rules}, reply=dict)
    server = raw(undo, boot(lab, network, lab.hosts[0], servers))
    client = raw(undo, boot(lab, network, lab.hosts[0], port_security_enabled=False))
    first, second = (lab.port(network, security_groups=[friends])["id"] for _ in range(2))
    ask = Packet(source_mac=client.mac, destination="10.0.0.250", protocol=UDP, source_port=9)
    asks = [replace(ask, source=f"10.9.{n}.1", destination_port=950) for n in range(3)]
    log = lab.hosts[0].agent.log
    start = len(log.read_text())
    for port_id, prefixes, wanted in (
        (first, [f"10.9.{2 * n}.0/24" for n in range(32)], [True, False, True]),
        (second, ["10.9.1.0/24", "fd09::/64"], [True, True, True]),
        (first, ["10.9.0.0/23"], [True, True, False]),
        (first, [], [False, True, False]),
        (second, [], [False, False, False]),
    ):
        pairs = [{"ip_address": each} for each in prefixes]
        lab.api.update("port", port_id, allowed_address_pairs=pairs)
        wait_for(lambda wanted=wanted: arrivals(client, server, asks) == wanted, f"{wanted}")
    assert "Something changed" not in log.read_text()[start:]


def test_a_moved_guest_keeps_its_connections_and_its_filter(lab, undo):
    network = lab.network("10.0.0.0/24", subnet=STATIC)
    both = group(lab)
    allow(lab, both, "tcp", 22)
    mover, peer = (boot(lab, network, lab.hosts[n], both) for n in (0, 2))
    boot(lab, network, mover.host)  # So that the host keeps the network, and what it has tracked.
    sessions = Session(undo, peer, mover, 22), Session(undo, mover, peer, 22)
    syn = Packet(source_mac=mover.mac, source=mover.address, protocol=TCP, source_port=9)
    many = [replace(syn, destination=f"10.0.0.{n}", destination_port=22) for n in range(200, 220)]
    assert all(arrivals(raw(undo, mover), raw(undo, peer), many))  # Too many to forget one by one.
    # Away, back to where its connections were once seen, away again, and to its peer.
    for host, server_first in ((1, True), (0, False), (1, False), (2, True)):
        mover.move(lab.hosts[host])
        assert all(each.works(1 << 20, server_first=server_first) for each in sessions)
        assert not tcp(peer, mover, mover.address, seconds=0.2)


def test_routed_connections_pass_though_each_way_takes_another_router(lab):
    red, blue = lab.network("10.0.0.0/24"), lab.network("10.0.1.0/24")
    lab.router(red, blue)
    clients, servers = group(lab), group(lab)
    allow(lab, servers, "tcp", remote_group_id=clients)
    client = boot(lab, red, lab.hosts[0], clients)
    server = boot(lab, blue, lab.hosts[1], servers)
    assert tcp(client, server, server.address)
    assert not tcp(server, client, client.address, seconds=0.5)


def test_one_networks_connection_lets_nothing_into_another(lab, undo):
    shut, ends = group(lab), []
    for _ in range(2):
        network = lab.network("10.0.0.0/24", subnet=STATIC)
        inner = boot(lab, network, lab.hosts[0], shut, fixed_ips=[{"ip_address": "10.0.0.11"}])
        outer = boot(lab, network, lab.hosts[0], port_security_enabled=False)
        ends.append((raw(undo, inner), raw(undo, outer)))
    (red, red_peer), (blue, blue_peer) = ends
    out = Packet(source="10.0.0.11", destination="10.0.0.99", source_port=7, destination_port=8)
    back = Packet(source="10.0.0.99", destination="10.0.0.11", source_port=8, destination_port=7)

    def passes(sender, receiver, packet):
        return arrivals(sender, receiver, [replace(packet, source_mac=sender.mac, protocol=UDP)])[0]

    assert passes(red, red_peer, out)
    assert not passes(blue_peer, blue, back)
    assert passes(red_peer, red, back)
    # Nor does a connection that someone else opens in a guest's name.
    witness = raw(undo, boot(lab, network, lab.hosts[0], port_security_enabled=False))
    assert passes(blue_peer, witness, out)
    assert not passes(blue_peer, blue, back)


def test_nothing_passes_before_the_filter_is_in_or_while_it_is_flushed(lab, undo):
    host = lab.hosts[0]
    network = lab.network("10.0.0.0/24", subnet=STATIC)
    own = group(lab)
    allow(lab, own, "tcp", 22)
    peer = raw(undo, boot(lab, network, host, port_security_enabled=False))
    port = lab.port(network, host, security_groups=[own], fixed_ips=[{"ip_address": "10.0.0.11"}])
    tap = undo.enter_context(closing(Tap(host, tap_name(port["id"]))))
    tap.mac = port["mac_address"]
    ssh = Packet(source_mac=peer.mac, source="10.0.0.99", destination="10.0.0.11", protocol=TCP)
    ssh = replace(ssh, source_port=4000, destination_port=22)
    telnet = replace(ssh, destination_port=23)
    forged = replace(ssh, source_mac=tap.mac, source="10.0.0.12", destination="10.0.0.99")
    mark = os.urandom(8)

    def attempt():
        peer.send(encode(telnet, mark, tap.mac))
        tap.send(encode(forged, mark, peer.mac))
        assert mark not in tap.heard() + peer.heard().replace(encode(telnet, mark)[14:], b"")

    wait_for(lambda: attempt() or lab.api.get("port", port["id"])["status"] == "ACTIVE", "ACTIVE")
    assert arrivals(peer, tap, [ssh, telnet]) == [True, False]

    damages = [["nft", "delete table inet quantum_filter"], ["nft", "flush ruleset"]]
    if lab.switch == "linuxbridge":
        allow(lab, own, "tcp", 24)  # So that the agent has not yet read this chain back.
        wait_for(lambda: arrivals(peer, tap, [replace(ssh, destination_port=24)])[0], "the rule")
        damages.insert(0, ["nft", f"flush chain inet quantum_filter ingress_{own}"])
    for damage in (
        damages if lab.switch == "linuxbridge" else [["ovs-ofctl", "del-flows", "br-int"]]
    ):
        host.agent.signal(signal.SIGSTOP)
        host.run(*damage)
        assert not wait_until(attempt, 0.3)
        host.agent.signal(signal.SIGCONT)
        wait_for(lambda: attempt() or arrivals(peer, tap, [ssh])[0], "the filter to come back")
        assert arrivals(peer, tap, [ssh, telnet]) == [True, False]


def test_a_hosts_other_firewall_neither_translates_nor_tracks_guests(lab, undo):
    host = lab.hosts[0]
    network = lab.network("10.0.0.0/24", subnet=STATIC)
    client, server = (lab.guest(network, each, static=True) for each in lab.hosts[:2])
    theirs = """table ip theirs {
        chain arriving { type nat hook prerouting priority dstnat; tcp dport 22 dnat to 10.0.0.99; }
        chain leaving { type nat hook postrouting priority srcnat; tcp dport 22 snat to 10.0.0.98; }
    }
    """
    host.run("nft", "-f", "-", input=theirs)
    undo.callback(host.run, "nft", "delete table ip theirs")
    host.run("conntrack", "-D", "-p", "tcp", "--dport", "22", check=False)  # Earlier tests'.
    assert Session(undo, client, server, 22).works()
    assert "dport=22 " not in host.run("conntrack", "-L", "-w", "0").stdout
