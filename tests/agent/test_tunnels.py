"""VXLAN networks, on hosts whose trunk is cut."""

import json
import signal
import socket

import pytest

from quantum.lab.probes import Stream, ping, tcp
from quantum.lab.processes import wait_until
from quantum.model.resources import tap_name
from tests.agent.devices import (
    apart,
    configurations,
    frame,
    joined,
    links,
    misses,
    reaches,
    wait_for_problem,
    wait_for_reason,
)
from tests.support.waiting import wait_for

VXLAN = {"provider:network_type": "vxlan"}
STATIC = {"enable_dhcp": False}
EVERY_MAC = "00:00:00:00:00:00"


@pytest.fixture
def lab(each_lab):
    for host in each_lab.hosts:
        each_lab.trunk.ip(f"link set {host.name} nomaster")
    yield each_lab
    for host in each_lab.hosts:
        each_lab.trunk.ip(f"link set {host.name} master trunk")


def device(guest):
    return "qx" + guest.vif.segment.bridge[2:]


def entries(host, name):
    found = json.loads(host.run("bridge", "-j", "fdb", "show", "dev", name).stdout)
    return {(entry["mac"], entry["dst"]) for entry in found if "dst" in entry}


def test_two_networks_with_one_cidr_cross_hosts_and_leave_nothing(lab, nic):
    one, two, three = lab.hosts
    red, blue = (lab.network("10.0.0.0/24", subnet=STATIC, **VXLAN) for _ in range(2))
    a, b, c = (lab.guest(red, host, static=True) for host in lab.hosts)
    x, y = (lab.guest(blue, host, static=True) for host in (one, two))
    assert (a.address, b.address, red["mtu"]) == (x.address, y.address, 1450)
    assert ping(a, b.address, size=1450 - 28)
    assert tcp(c, a, a.address)
    assert tcp(x, y, y.address)
    assert apart(nic(x), nic(a), nic(b), nic(c))
    tagged = [(0x8100, 100)]
    assert misses(nic(a), nic(b), nic(y), tags=tagged)

    # A port's frames go to its host alone, and a network's to no host that lacks it.
    wire = nic(lab.management, three.name)
    assert reaches(nic(a), nic(b), source="02:00:00:00:00:77")
    assert misses(nic(a), wire, to=b.mac, source=a.mac)
    assert misses(nic(x), wire)
    assert reaches(nic(b), nic(a), to="02:00:00:00:00:77", source=b.mac)
    expected = {(mac, each.host.address) for each in (b, c) for mac in (each.mac, EVERY_MAC)}
    assert entries(one, device(a)) == expected

    with Stream(a, b.address) as stream:
        index = links(one)[device(a)]["ifindex"]
        one.agent.stop(signal.SIGKILL)
        c.remove()
        one.agent.start()
        left = {(mac, two.address) for mac in (b.mac, EVERY_MAC)}
        wait_for(lambda: entries(one, device(a)) == left, "the entries of the host that left to go")
    assert (stream.lost, links(one)[device(a)]["ifindex"]) == (0, index)

    b.move(three)
    assert ping(a, b.address)
    moved = {(mac, three.address) for mac in (b.mac, EVERY_MAC)}
    wait_for(lambda: entries(one, device(a)) == moved, "the entries to follow")

    for guest in (a, b, x, y):
        guest.remove()
    for host in lab.hosts:
        wait_for(lambda h=host: not [n for n in links(h) if n[:2] in ("qb", "qx")], "no device")
        wait_for(lambda h=host: "4789" not in h.run("nft", "list", "ruleset").stdout, "no rule")
        if lab.switch == "ovs":
            wait_for(lambda h=host: "qx" not in h.run("ovs-vsctl", "show").stdout, "no port")


def test_only_a_networks_own_hosts_are_heard_and_damage_is_mended(lab, tap):
    one, two, three = lab.hosts
    network = lab.network(**VXLAN)
    ports = [lab.port(network, host) for host in (one, two)]
    near, far = (tap(h, tap_name(p["id"])) for h, p in zip((one, two), ports, strict=True))
    assert joined(near, far)
    header = b"\x08\0\0\0" + network["provider:segmentation_id"].to_bytes(3) + b"\0"

    def heard_from(host, seconds):
        mark = host.name.encode() * 10
        with host.socket(socket.AF_INET, socket.SOCK_DGRAM) as line:

            def heard():
                line.sendto(header + frame(mark), (one.address, 4789))
                return mark in near.heard()

            return wait_until(heard, seconds)

    assert heard_from(two, 20)
    assert not heard_from(three, 0.2)

    (name,) = (name for name in links(one) if name.startswith("qx"))
    before = entries(one, name)
    one.run("nft", "flush ruleset")
    one.run("bridge", "fdb", "del", EVERY_MAC, "dev", name)
    one.run("bridge", "fdb", "add", "02:00:00:00:00:77", "dev", name, "dst", three.address)
    two.ip(f"link del {name}")
    wait_for(lambda: entries(one, name) == before, "the entries")
    wait_for(lambda: "4789" in one.run("nft", "list", "ruleset").stdout, "the rules")
    assert joined(near, far)
    assert not heard_from(three, 0.2)


def test_the_rules_of_an_agent_that_died_after_its_last_tunnel_are_removed(host):
    host.agent.stop(signal.SIGKILL)
    host.run("nft", "add table inet quantum_tunnels")
    host.agent.start()
    wait_for(lambda: "quantum_tunnels" not in host.run("nft", "list", "tables").stdout, "it to go")


def test_an_underlay_that_cannot_carry_a_network_is_reported(lab, host, undo):
    undo.callback(host.ip, "link set eth0 mtu 1500")
    host.ip("link set eth0 mtu 1499")
    port = lab.port(lab.network(**VXLAN), host)
    wait_for_reason(lab, port["id"], "needs 1500 in a tunnel, which is above the 1499 of eth0")
    lab.api.update("network", port["network_id"], mtu=1449)
    lab.api.wait_for(port["id"], "ready")

    config = host.config.read_text()
    undo.callback(host.agent.stop)
    undo.callback(host.config.write_text, config)
    host.config.write_text(config.replace(f"address = {host.address}", "address = 198.18.1.1"))
    host.agent.restart()
    wait_for_problem(lab, host, "no address 198.18.1.1")
    wait_for_reason(lab, port["id"], "no address 198.18.1.1")
    host.ip("address add 198.18.1.1/32 dev eth0")
    undo.callback(host.ip, "address del 198.18.1.1/32 dev eth0")
    lab.api.wait_for(port["id"], "ready")
    wait_for(lambda: not configurations(lab, host)["problems"], "no problem")


def test_the_two_switches_share_a_network_over_ipv6(new_lab):
    lab = new_lab(switch="ovs", plugin="vxlan", server_config={"vxlan": {"ip_version": 6}})
    for n, host in enumerate(lab.hosts, 1):
        host.agent.stop()
        host.ip(f"address add 2001:db8::{n}/64 dev eth0 nodad")
        host.run("ethtool", "-K", "eth0", "tx", "off")  # As a real NIC finishes checksums.
        config = host.config.read_text().replace(f"= {host.address}", f"= 2001:db8::{n}")
        if n == 2:
            host.run("ovs-vsctl", "del-br", "br-int")
            (host.state_dir / "state.jsonl").unlink(missing_ok=True)
            config = config.replace("switch = ovs", "switch = linuxbridge").partition("[ovs]")[0]
        host.config.write_text(config)
        host.agent.start()
    network = lab.network("10.0.0.0/24", subnet=STATIC)
    a, b = (lab.guest(network, host, static=True) for host in lab.hosts)
    assert (a.vif.vif_type, b.vif.vif_type, network["mtu"]) == ("ovs", "tap", 1430)
    assert ping(a, b.address, size=1430 - 28)
    assert tcp(a, b, b.address)
    assert tcp(b, a, a.address, size=1 << 22)  # Too much for a path that drops merged packets.
