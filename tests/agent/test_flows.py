"""Filters, in the ways that are peculiar to Open vSwitch's two datapaths."""

import os
import signal
from contextlib import closing

import pytest
from msgspec.structs import replace

from quantum.lab.processes import wait_until
from quantum.model.filters import ICMPV6, SCTP, TCP, UDP
from quantum.model.resources import tap_name
from quantum.model.verdicts import Packet
from quantum_agents.switches.ovs import cache
from tests.agent.devices import BROADCAST, frame
from tests.agent.test_recovery import logged
from tests.lab.test_filters import STATIC, allow, boot, group
from tests.support.packets import arrivals, deliver, encode, fragments
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.wire, pytest.mark.ovs]


@pytest.fixture
def network(lab):
    return lab.network("10.0.0.0/24", "fd00::/64", subnet=STATIC, port_security_enabled=True)


@pytest.fixture
def ends(lab, network, host, tap):
    """Makes taps on one host, whose ports are in these groups."""

    def make(count, *groups, **fields):
        made = []
        for _ in range(count):
            port = lab.port(network, host, security_groups=list(groups), **fields)
            made.append(end := tap(host, tap_name(port["id"])))
            end.port_id, end.mac = port["id"], port["mac_address"]
            end.four, end.six = sorted(fixed["ip_address"] for fixed in port["fixed_ips"])
        for end in made:
            lab.wait_for_port(end.port_id, "ACTIVE")
        return made

    return make


def packet(sender, receiver, protocol, source_port, destination_port, version="four"):
    return Packet(
        source_mac=sender.mac,
        source=getattr(sender, version),
        destination=getattr(receiver, version),
        protocol=protocol,
        source_port=source_port,
        destination_port=destination_port,
    )


class Probe:
    """A packet that can be told from all others."""

    def __init__(self, sender, receiver, packet, *, to=None, fragmented=False):
        self.sender, self.receiver, self.packet = sender, receiver, packet
        self.mark, self._to, self._fragmented = os.urandom(8), to or receiver.mac, fragmented

    def send(self):
        frames = [encode(self.packet, self.mark, self._to)]
        if self._fragmented:
            frames = fragments(self.packet, self.mark * 200, self._to, 1400)
        for each in frames:
            self.sender.send(each)


def probes(sender, receiver, packets, **options):
    return [Probe(sender, receiver, each, **options) for each in packets]


def leaks(refused, welcome):
    """Those of the first that arrive, by the time that all of the second, sent later, have.

    On the kernel's datapath an ARP probe would overtake them, as it needs fewer upcalls.
    """
    heard = {probe.receiver: bytearray() for probe in (*refused, *welcome)}

    def arrived(probe):
        heard[probe.receiver].extend(probe.receiver.heard())
        return probe.mark[:6] in heard[probe.receiver]

    def all_welcome():
        for probe in (*refused, *welcome):
            probe.send()
        return wait_until(lambda: all(map(arrived, welcome)), 1)

    wait_for(all_welcome, "what is allowed to arrive", 60)
    return [probe.packet for probe in refused if arrived(probe)]


@pytest.mark.smoke
def test_the_datapath_enforces_a_filter(lab, ends):
    clients, servers = group(lab), group(lab)
    rules = [
        allow(lab, servers, protocol, 80, ethertype=ethertype, remote_group_id=clients)
        for protocol in ("udp", "sctp")
        for ethertype in ("IPv4", "IPv6")
    ]
    # A flood to more guests than the kernel can put work aside for.
    (client,), (server, *others) = ends(1, clients), ends(12, servers)
    kinds = [(protocol, version) for protocol in (UDP, SCTP) for version in ("four", "six")]
    asks = [packet(client, server, protocol, 7, 80, version) for protocol, version in kinds]
    refused = [replace(each, destination_port=81) for each in asks]
    refused += [replace(asks[0], protocol=TCP), replace(asks[0], source=others[0].four)]
    replies = [packet(server, client, UDP, 80, 7, version) for version in ("four", "six")]
    unasked = [packet(server, client, protocol, 80, 8, version) for protocol, version in kinds]
    stranger = Probe(others[0], server, packet(others[0], server, UDP, 7, 80))
    assert not leaks([stranger, *probes(client, server, refused)], probes(client, server, asks))
    assert not leaks(probes(server, client, unasked), probes(server, client, replies))

    pieces = [probes(client, server, each[:2], fragmented=True) for each in (refused, asks)]
    assert not leaks(*pieces)
    # Each verdict is cached before the next packet is sent, and must not be taken for that one's.
    own = replace(asks[1], protocol=ICMPV6, icmp_type=136, target=client.six, named_mac=client.mac)
    forged = [replace(own, target=others[0].six), replace(own, named_mac=others[0].mac)]
    for receiver, rounds in ((server, [[], forged]), (others[1], [forged, []])):
        for sent in rounds:
            assert not leaks(probes(client, receiver, sent), probes(client, receiver, [own]))

    floods = [replace(asks[0], destination="10.0.0.255", destination_port=n) for n in (81, 80)]
    assert not leaks(*([Probe(client, o, each, to=BROADCAST) for o in others] for each in floods))

    lab.api.delete("security_group_rule", rules[0])
    wait_for(
        lambda: not leaks(probes(server, client, replies[:1]), probes(server, client, replies[1:])),
        "one connection to end",
    )


def test_sctp_has_replies_only_on_the_ports_of_its_association(lab, ends):
    (inner,), (outer,) = ends(1, group(lab)), ends(1, port_security_enabled=False)
    replies = [packet(outer, inner, SCTP, *ports) for ports in ((80, 7), (80, 8), (81, 7))]
    assert arrivals(inner, outer, [packet(inner, outer, SCTP, 7, 80)]) == [True]
    wait_for(lambda: arrivals(outer, inner, replies) == [True, False, False], "just the reply")


def test_a_guests_own_flooded_packet_still_has_replies(lab, ends):
    own = group(lab)
    allow(lab, own, "udp", 80)
    (inner,), (outer,) = ends(1, own), ends(1, port_security_enabled=False)
    question = encode(packet(inner, outer, UDP, 7, 80), b"question", BROADCAST)
    assert b"question" in deliver(inner, outer, [question])
    assert arrivals(outer, inner, [packet(outer, inner, UDP, 80, 7)]) == [True]


def test_a_port_inherits_no_connection_with_its_number(lab, host, ends):
    def number(end):
        return host.run("ovs-vsctl", "get", "interface", end.name, "ofport").stdout

    def new_port():
        host.agent.restart()  # It starts again from the lowest number that is free.
        return ends(1, shut, fixed_ips=[{"ip_address": a} for a in ("10.0.0.99", "fd00::99")])[0]

    shut, (outer,) = group(lab), ends(1, port_security_enabled=False)
    first = new_port()
    zone, reply = number(first), packet(outer, first, UDP, 80, 7)
    assert arrivals(first, outer, [packet(first, outer, UDP, 7, 80)]) == [True]
    assert arrivals(outer, first, [reply]) == [True]
    first.close()
    lab.api.delete("port", first.port_id)
    wait_for(lambda: first.name not in host.run("ovs-vsctl", "show").stdout, "the tap to go")
    second = new_port()
    assert number(second) == zone
    assert arrivals(outer, second, [reply]) == [False]
    assert arrivals(second, outer, [packet(second, outer, UDP, 7, 80)]) == [True]
    assert arrivals(outer, second, [reply]) == [True]


def test_no_cached_verdict_outlasts_a_repair(lab, host, ends, undo):
    """Open vSwitch 3.1.0 may change the wrong one of two cached flows that overlap.

    Which one goes by a hash, so each of many ports is given such a pair.
    """
    allow(lab, own := group(lab), "udp", 80)
    server, *clients = ends(17, own)
    asks = [Probe(each, server, packet(each, server, UDP, 7, 80)) for each in clients]
    forged = [
        Probe(each.sender, server, replace(each.packet, source_mac="02:00:00:00:00:77"))
        for each in asks
    ]

    def cached_while(sent):
        for probe in sent:
            probe.send()
        return host.run("ovs-appctl", "dpctl/dump-flows").stdout

    host.run("ovs-vsctl", "set", "open", ".", "other_config:max-idle=1500")
    undo.callback(host.run, "ovs-vsctl", "remove", "open", ".", "other_config", "max-idle")
    host.agent.signal(signal.SIGSTOP)
    try:
        # When this frame's flow lapses, the wide one that comes last is looked up in its place.
        for client in clients:
            client.send(frame(bytes(46), source=client.mac))
        assert not leaks([], asks)
        host.run("ovs-ofctl", "del-flows", "br-int")
        wait_for(lambda: "ct(" not in cached_while(asks), "the narrow flows to drop")
        wait_for(lambda: "0x88b5" not in cached_while(asks + forged), "the first flows to lapse")
    finally:
        host.agent.signal(signal.SIGCONT)
    server.heard()
    silent = set(asks)

    def all_arrive():
        for probe in asks:
            probe.send()
        heard = server.heard()
        silent.difference_update(each for each in asks if each.mark[:6] in heard)
        return not silent

    wait_for(all_arrive, "every path to open again", 60)


@pytest.mark.parametrize(
    ("version", "sound"),
    [("2.17.9", False), ("3.1.0", False), ("3.3.0", True), ("3.10.1", True), ("4.0.0", True)],
)
def test_only_an_old_switch_has_its_cache_emptied(version, sound):
    assert cache.is_sound(f"ovs-vswitchd (Open vSwitch) {version}\nDPDK 22.11.1\n") == sound


def test_a_cache_that_cannot_be_reached_is_tried_again_and_logged_once(tmp_path, caplog):
    unreachable = cache.Cache(tmp_path)
    assert [unreachable.refresh(), unreachable.refresh()] == [False, False]
    assert caplog.text.count("no control socket") == 1


def test_a_download_outlasts_the_loss_of_the_trackers_entries(lab, network, host):
    """The first to speak afterwards is the server, from which the client allows nothing."""
    servers = group(lab)
    allow(lab, servers, "tcp", 80, remote_group_id=(clients := group(lab)))
    client, server = boot(lab, network, host, clients), boot(lab, network, host, servers)
    repaired = logged(host.agent, "Something changed the flows")
    with server.socket() as listener, client.socket() as near:
        listener.bind((server.address, 80))
        listener.listen()
        near.settimeout(30)
        near.connect(listener.getsockname())
        with closing(listener.accept()[0]) as far:
            host.part("ovs-vswitchd").restart(signal.SIGKILL)
            far.sendall(b"1")
            assert near.recv(1) == b"1"
            client.move(lab.hosts[1])
            far.sendall(b"2")
            assert near.recv(1) == b"2"
    assert not repaired()
