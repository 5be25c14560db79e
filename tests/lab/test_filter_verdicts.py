"""Random rules and real packets: each switch must agree with `verdicts.judge`."""

import random
from collections import Counter
from contextlib import ExitStack, closing
from itertools import count

import pytest
from msgspec.structs import replace

from quantum.lab.processes import wait_until
from quantum.model import filters
from quantum.model.filters import SCTP, TCP, UDP, Group, PortFilter, Rule, Source
from quantum.model.resources import tap_name
from quantum.model.verdicts import ICMP_OF, Packet, judge
from tests.agent.devices import Tap
from tests.support.packets import ERRORS, arrivals

ROUNDS = 6
PORTS = (1, 22, 23, 80, 255, 256, 1023, 1024, 8080, 65535)
ECHO = {4: (8, 0), 6: (128, 129)}
ICMP_KINDS = {4: [(8, 0), (8, 0), (13, 0), (42, 1), (42, 2)], 6: [(128, 0), (200, 0), (200, 1)]}
# Nothing tells two connections of such a protocol apart, so each direction has its own.
PORTLESS = {"ingress": (112, 253), "egress": (50, 254)}
REMOTES = {
    4: ("10.0.0.21", "10.0.0.22", "10.0.0.130", "172.16.0.5", "172.16.1.5", "192.0.2.7"),
    6: ("fd00::21", "fd00::22", "fd00::1:30", "fd16::5", "fd16:1::5", "2001:db8::7"),
}
PREFIXES = {
    4: ("10.0.0.21/32", "10.0.0.0/25", "10.0.0.0/8", "172.16.0.0/23", "128.0.0.0/1"),
    6: ("fd00::21/128", "fd00::/112", "fd00::/8", "fd16::/31", "2000::/3"),
}
OPPOSITE = {"ingress": "egress", "egress": "ingress"}


class World:
    """What the server was told, kept in the terms that `judge` takes."""

    def __init__(self, lab, undo):
        self.lab, self.random = lab, random.Random(6)
        self.network = lab.network("10.0.0.0/24", "fd00::/64", subnet={"enable_dhcp": False})
        self.rules = {lab.api.create("security_group", name=n)["id"]: [] for n in "abcd"}
        for rule in lab.api.list("security_group_rule"):
            if rule["security_group_id"] in self.rules:
                lab.api.delete("security_group_rule", rule["id"])
        self.ports, self._undo, self._numbers = {}, undo, count(2000)
        self.seen = Counter()

    def port(self, number, pairs=(), host=None, **fields):
        fixed = [{"ip_address": each} for each in (f"10.0.0.{number}", f"fd00::{number}")]
        fields |= {"fixed_ips": fixed, "allowed_address_pairs": [{"ip_address": p} for p in pairs]}
        port = self.lab.port(self.network, host, security_groups=[], **fields)
        self.ports[port["id"]] = port
        return port

    def end(self, number, host, pairs=(), **fields):
        port = self.port(number, pairs, host, **fields)
        tap = self._undo.enter_context(closing(Tap(host, tap_name(port["id"]))))
        tap.port_id, tap.mac = port["id"], port["mac_address"]
        self.lab.wait_for_port(port["id"], "ACTIVE")
        return tap

    def regroup(self, port_id, least):
        groups = self.random.sample(list(self.rules), self.random.randint(least, 3))
        self.ports[port_id] = self.lab.api.update("port", port_id, security_groups=groups)

    def add_rules(self):
        for group, rules in self.rules.items():
            known = {replace(rule, id="") for rule in rules}
            new = [r for r in dict.fromkeys(self._rule() for _ in range(6)) if r not in known]
            bodies = {"security_group_rules": [_body(group, rule) for rule in new]}
            made = self.lab.api.request("POST", "/security-group-rules", bodies, reply=dict)
            ids = (each["id"] for each in made["security_group_rules"])
            rules += (replace(rule, id=id) for rule, id in zip(new, ids, strict=True))

    def drop_rules(self):
        for rules in self.rules.values():
            while len(rules) > 3:
                gone = rules.pop(self.random.randrange(len(rules)))
                self.lab.api.delete("security_group_rule", gone.id)

    def _rule(self):
        pick = self.random.choice
        direction, version = pick(list(OPPOSITE)), pick((4, 6))
        protocol = pick((None, None, TCP, TCP, UDP, ICMP_OF[version], SCTP, PORTLESS[direction][0]))
        fields = pick(
            ({}, {"remote_prefix": pick(PREFIXES[version])}, {"remote_group": pick([*self.rules])})
        )
        if protocol in filters.WITH_PORTS:
            ends = tuple(sorted((pick(PORTS[1:]), pick(PORTS[:-1]))))
            fields["ports"] = pick((None, ends, ends, (ends[0], ends[0])))
            fields["ports"] = None if fields["ports"] == (1, 65535) else fields["ports"]
        elif protocol == ICMP_OF[version]:
            kind = pick(ICMP_KINDS[version])
            fields["icmp_type"], fields["icmp_code"] = pick((kind, (kind[0], None), (None, None)))
        return Rule(id="", direction=direction, ip_version=version, protocol=protocol, **fields)

    def opener(self, subject, peer, direction):
        """The first packet of a connection that has never been."""
        pick = self.random.choice
        version = pick((4, 6))
        own = {4: ("10.0.0.11", "10.9.0.77"), 6: ("fd00::11", "fd09::77")}[version]
        local, remote = pick(own), pick(REMOTES[version])
        protocol = pick((TCP, TCP, UDP, UDP, ICMP_OF[version], SCTP, pick(PORTLESS[direction])))
        fields = {"protocol": protocol, "source_port": next(self._numbers)}
        if protocol in filters.WITH_PORTS:
            fields["destination_port"] = pick(PORTS)
        elif protocol == ICMP_OF[version]:
            fields["icmp_type"], fields["icmp_code"] = pick(ICMP_KINDS[version])
        if direction == "ingress":
            return Packet(source_mac=peer.mac, source=remote, destination=local, **fields)
        local = pick((local,) * 9 + (REMOTES[version][1],))
        return Packet(source_mac=subject.mac, source=local, destination=remote, **fields)

    def passes(self, end, direction, packet):
        port = self.ports[end.port_id]
        own = PortFilter(
            mac_address=end.mac,
            sources=tuple(Source(end.mac, each) for each in _prefixes(port)),
            groups=tuple(port["security_groups"]),
        )
        groups = {id: Group(id=id, rules=tuple(rules)) for id, rules in self.rules.items()}
        members = [
            filters.member(group, id, _prefixes(each))
            for id, each in self.ports.items()
            for group in each["security_groups"]
        ]
        if packet.opener:
            packet = replace(packet, opener=(OPPOSITE[direction], packet.opener[1]))
        return judge(
            own if port["port_security_enabled"] else None, groups, members, direction, packet
        ).passes

    def check(self, sender, receiver, make, stage):
        """Sends what `make` gives until the hosts have caught up. Returns those that passed."""
        wrong, passed = [], []

        def agrees():
            packets = make()
            wanted = [
                self.passes(sender, "egress", each) and self.passes(receiver, "ingress", each)
                for each in packets
            ]
            results = list(zip(packets, wanted, arrivals(sender, receiver, packets), strict=True))
            wrong[:] = [f"{'lost' if a else 'LEAKED'}: {p}" for p, a, b in results if a != b]
            passed[:] = [packet for packet, _, arrived in results if arrived]
            self.seen.update((stage, each) for each in ([] if wrong else wanted))
            return not wrong

        assert wait_until(agrees, 30), "\n".join([stage, *wrong[:8], str(self.rules)])
        return passed


def _prefixes(port):
    return [each["ip_address"] for each in port["fixed_ips"] + port["allowed_address_pairs"]]


def _body(group, rule):
    low, high = rule.ports or (rule.icmp_type, rule.icmp_code)
    return {
        "security_group_id": group,
        "direction": rule.direction,
        "ethertype": f"IPv{rule.ip_version}",
        "protocol": rule.protocol and str(rule.protocol),
        "port_range_min": low,
        "port_range_max": high,
        "remote_ip_prefix": rule.remote_prefix,
        "remote_group_id": rule.remote_group,
    }


def answers(first, mac):
    """A reply, and an ICMP error, where connections of the packet's kind have them."""
    version = first.ip_version
    back = Packet(
        source_mac=mac, source=first.destination, destination=first.source, opener=("egress", first)
    )
    icmp = replace(back, protocol=ICMP_OF[version], icmp_code=0, source_port=first.source_port)
    if first.protocol in (TCP, UDP):
        ports = {"source_port": first.destination_port, "destination_port": first.source_port}
        yield replace(back, protocol=first.protocol, **ports)
        yield replace(icmp, icmp_type=ERRORS[version][0], icmp_code=ERRORS[version][1])
    elif first.icmp_type == ECHO[version][0]:
        yield replace(icmp, icmp_type=ECHO[version][1])


@pytest.fixture
def world(each_lab):
    with ExitStack() as undo:
        yield World(each_lab, undo)


def test_the_switch_agrees_with_the_plain_reading(world):
    here, there, _ = world.lab.hosts
    subject = world.end(11, here, ["10.9.0.0/24", "fd09::/64"])
    near = world.end(12, here, ["0.0.0.0/0", "::/0"])
    far = world.end(13, there, port_security_enabled=False)
    members = [world.port(21, ["172.16.0.0/24", "fd16::/64"]), world.port(22, ["10.0.0.21"])]
    ways = [(peer, way) for peer in (near, far) for way in OPPOSITE]

    for _ in range(ROUNDS):
        world.add_rules()
        for end in (subject, near):
            world.regroup(end.port_id, 2)
        replies = []
        for peer, way in ways:
            ends = (subject, peer) if way == "egress" else (peer, subject)

            def openers(peer=peer, way=way):
                return [world.opener(subject, peer, way) for _ in range(60)]

            opened = world.check(*ends, openers, "first packets")
            back = [each for first in opened for each in answers(first, ends[1].mac)]
            replies.append((*reversed(ends), back.copy))
        for each in replies:
            world.check(*each, "replies")
        world.drop_rules()
        for port in members:
            world.regroup(port["id"], 0)
        for each in replies:
            world.check(*each, "replies after a change")

    for stage in ("first packets", "replies after a change"):
        assert min(world.seen[stage, True], world.seen[stage, False]) > 50, world.seen
