"""Flat networks, over a NIC and on a bridge that the operator made."""

import signal

import pytest

from quantum.lab.probes import Stream, ping, tcp
from quantum.model.resources import tap_name
from tests.agent.devices import (
    apart,
    configurations,
    joined,
    links,
    misses,
    parted,
    wait_for_problem,
    wait_for_reason,
    wait_for_stray,
)
from tests.support.labs import is_free
from tests.support.waiting import wait_for

STATIC = {"enable_dhcp": False}
MAC = "02:00:00:00:77:01"


@pytest.fixture
def lab(each_lab):
    return each_lab


def flat(lab, *cidrs, **fields):
    provider = {"provider:network_type": "flat", "provider:physical_network": "physnet1"}
    return lab.network(*cidrs, subnet=STATIC, **provider, **fields)


def described(host, *names):
    found = links(host)
    keys = ("ifindex", "flags", "mtu", "master", "group", "address", "ifalias")
    return [
        [
            *map(found[name].get, keys),
            [a["local"] for a in found[name]["addr_info"] if "label" in a],
        ]
        for name in names
    ]


def leftovers(host):
    return [name for name in links(host) if name[0] == "q"]


def test_a_nic_carries_a_flat_network_untagged_and_is_given_back(lab, host, nic, undo):
    wait_for(lambda: not leftovers(host), "earlier networks to go")
    before = described(host, "eth1")
    network = flat(lab, "10.0.0.0/24")
    a, b = (lab.guest(network, each, static=True) for each in lab.hosts[:2])
    wired = lab.trunk_guest(network, static=True)
    assert ping(a, b.address, size=1472)
    assert tcp(wired, a, a.address)
    mine, trunk = nic(a), nic(lab.trunk, host.name)
    assert joined(mine, trunk)
    assert {frame.vlan for frame in trunk.frames()} == {None}
    for tag in [(0x8100, 0), (0x8100, 1), (0x8100, 100), (0x88A8, 100)]:
        assert misses(mine, trunk, tags=[tag, (0x8100, 100)])
    assert misses(trunk, mine, tags=[(0x8100, 100)])
    assert misses(mine, trunk, to="01:80:c2:00:00:00")
    with Stream(a, b.address) as stream:
        host.agent.restart(signal.SIGKILL)
    assert stream.lost == 0

    host.ip("address add 10.9.0.1/24 dev eth1")
    undo.callback(host.ip, "address del 10.9.0.1/24 dev eth1")
    lab.trunk.ip("address add 10.9.0.2/24 dev trunk")
    undo.callback(lab.trunk.ip, "address del 10.9.0.2/24 dev trunk")
    if lab.datapath != "netdev":
        wait_for_reason(lab, a.port_id, "has an address of the host's")
    assert ping(lab.trunk, "10.9.0.1")
    undo.close()
    assert ping(a, b.address)

    lab.trunk.ip(f"link set {host.name} down")
    undo.callback(lab.trunk.ip, f"link set {host.name} up")
    wait_for_reason(lab, a.port_id, "eth1 has no carrier")
    undo.close()
    lab.wait_for_port(a.port_id, "ACTIVE")
    a.remove()
    wait_for(lambda: not leftovers(host) and described(host, "eth1") == before, "eth1 as it was")


@pytest.fixture
def br0(lab, host, undo):
    """The operator's bridge over eth1, with an address of the host's. It is given no MAC or MTU."""
    wait_for(lambda: not leftovers(host), "earlier networks to go")
    config = host.config.read_text()
    undo.callback(host.config.write_text, config)
    host.agent.stop()
    if lab.switch == "ovs":
        host.run("ovs-vsctl", "del-port", "eth1")
    host.ip(f"link set eth1 address {MAC}", "link add br0 up type bridge")
    undo.callback(host.ip, "link del br0")
    undo.callback(host.agent.stop)
    host.ip("link set eth1 master br0", "address add 10.0.0.254/24 dev br0")
    host.run("ethtool", "-K", "eth1", "tx", "off")  # As a real NIC finishes checksums.
    host.config.write_text(config.replace("physnet1:eth1", "physnet1:br0"))
    host.agent.start()


def test_guests_join_the_operators_bridge_which_stays_as_it_was(lab, host, br0, tap, nic):
    network = flat(lab, "10.0.0.0/24", mtu=1400)
    # The operator's own guest, whose MAC a user has given to a port.
    twin = lab.port(network, host)
    theirs = tap(host, "vnet0", "fe" + twin["mac_address"][2:])
    host.ip("link set vnet0 master br0 up")
    far = lab.guest(network, lab.hosts[1], static=True)
    assert joined(theirs, peer := nic(far))
    before = described(host, "br0", "eth1", "vnet0")
    with Stream(far, "10.0.0.254") as stream:
        near = lab.guest(network, host, static=True)
        port = lab.port(network, host)
        host.agent.signal(signal.SIGSTOP)  # Or it would attach the tap before that has its MAC.
        low = tap(host, tap_name(port["id"]), "00:00:00:00:00:01")
        host.agent.signal(signal.SIGCONT)
        assert joined(low, peer)
        assert described(host, "br0", "eth1", "vnet0") == before
        with Stream(near, far.address) as guests:
            host.agent.restart(signal.SIGKILL)
        assert tcp(far, near, near.address)
        assert tcp(host, near, near.address)
        assert joined(low, theirs)
        if lab.switch == "linuxbridge":
            assert near.vif.bridge == links(host)[near.device]["master"] == "br0"
        trunk = nic(lab.trunk, host.name)
        assert misses(low, trunk, theirs, tags=[(0x8100, 100)])
        assert misses(trunk, low, tags=[(0x8100, 100)])
        assert misses(low, trunk, to="01:80:c2:00:00:00")

        if lab.vlans:
            vlan = lab.trunk_network()
            tagged = [lab.guest(vlan, each) for each in lab.hosts[:2]]
            assert joined(*map(nic, tagged))
            assert apart(low, *map(nic, tagged))
            tagged[0].remove()

        lab.api.delete("port", port["id"])
        wait_for_stray(lab, host, low.name)
        assert parted(low, peer, theirs, nic(near), nic(host, "br0"))
        low.close()
        near.remove()
        lab.api.delete("port", twin["id"])
        wait_for(lambda: not leftovers(host), "the network to go")
    assert (stream.lost, guests.lost) == (0, 0)
    assert described(host, "br0", "eth1", "vnet0") == before
    assert joined(theirs, peer)
    wait_for(lambda: not configurations(lab, host)["strays"], "no stray")

    far.remove()
    lab.api.delete("network", network["id"])
    wait_for(lambda: is_free(lab.api, network), "the hosts to let go of it")
    assert described(host, "br0", "eth1", "vnet0") == before


def test_a_guest_on_the_operators_bridge_is_filtered(lab, host, br0):
    network = flat(lab, "10.0.0.0/24")
    group = lab.api.create("security_group", name="web")["id"]
    rule = {"direction": "ingress", "protocol": "tcp", "port_range_min": 80, "port_range_max": 80}
    lab.api.create("security_group_rule", rule, security_group_id=group)
    near = lab.guest(lab.port(network, security_groups=[group]), host, static=True)
    far = lab.guest(network, lab.hosts[1], static=True)
    assert tcp(near, far, far.address)
    assert tcp(far, near, near.address, port=80)
    assert tcp(far, host, "10.0.0.254")
    for stranger in (far, host):
        assert not tcp(stranger, near, near.address, port=22, seconds=0.3)
    assert not tcp(near, host, "10.0.0.254", seconds=0.3)
    lab.api.update("port", near.port_id, port_security_enabled=False, security_groups=[])
    assert tcp(near, host, "10.0.0.254")


@pytest.mark.parametrize("each_lab", ["linuxbridge"], indirect=True)
def test_a_port_that_the_kernel_cannot_filter_is_down_and_shut(lab, host, undo):
    network = flat(lab, "10.0.0.0/24")
    near, far = (lab.guest(network, each, static=True) for each in lab.hosts[:2])
    host.run("mount", "-t", "tmpfs", "none", "/proc/sys/net/bridge")  # As if it were not loaded.
    undo.callback(host.run, "umount", "/proc/sys/net/bridge")
    host.agent.restart()
    wait_for_reason(lab, near.port_id, "modprobe br_netfilter")
    assert not ping(near, far.address, seconds=1)
    undo.close()
    lab.wait_for_port(near.port_id, "ACTIVE")
    assert ping(near, far.address)


def test_another_firewalls_drop_is_survived_or_named(lab, host, undo):
    network = flat(lab, "10.0.0.0/24")
    near, far = (lab.guest(network, each, static=True) for each in lab.hosts[:2])
    host.run("sh", "-c", "echo 1 > /proc/sys/net/bridge/bridge-nf-call-iptables")
    chain = "chain FORWARD { type filter hook forward priority 0; policy drop; }"
    host.run("nft", "-f", "-", input=f"table ip filter {{ {chain}\n}}\n")
    undo.callback(host.run, "nft", "delete table ip filter")
    if lab.switch == "linuxbridge":
        wait_for_problem(lab, host, "The chain FORWARD of the table ip filter drops")
        wait_for_problem(lab, host, "`iptables -I FORWARD -i qb+ -j ACCEPT`")
        host.agent.stop()  # The next one finds the chain already there.
        earlier = host.agent.log.stat().st_size
        host.agent.start()
        wait_for(lambda: b"The chain FORWARD" in host.agent.log.read_bytes()[earlier:], "its word")
        assert not ping(near, far.address, seconds=1)
        host.run("nft", 'insert rule ip filter FORWARD iifname "qb*" counter accept')
    assert ping(near, far.address)
    wait_for(lambda: not configurations(lab, host)["problems"], "no problem")
    assert "policy drop" in host.run("nft", "list table ip filter").stdout
