"""The netns driver, on real namespaces inside one that plays the host."""

import json
import re
import shlex
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantum.errors import PlugError
from quantum.lab.places import Place
from quantum.model import Address, HostRoute, Segment, Vif
from quantum.model.resources import tap_name
from quantum.vif import load_driver
from tests.support.waiting import wait_for

driver = load_driver("netns")

V4 = Address(ip_address="10.0.0.5", prefix_length=24, gateway_ip="10.0.0.1")
V6 = Address(ip_address="fd10::5", prefix_length=64, gateway_ip="fd10::1")


def new_vif(**fields):
    port_id = str(uuid.uuid4())
    usual = {
        "port_id": port_id,
        "network_id": "network",
        "host": "host",
        "mac_address": "fa:16:3e:" + uuid.UUID(port_id).bytes[:3].hex(":"),
        "mtu": 1500,
        "segment": Segment(network_type="vlan", physical_network="physnet1", segmentation_id=100),
        "driver": "netns",
        "vif_type": "tap",
        "bridge": "br-int",
        "device": tap_name(port_id),
    }
    return Vif(**{**usual, **fields})


@pytest.fixture
def host(tmp_path):
    host = Place(tmp_path / "host", None)
    host.open()
    try:
        host.ip("netns add guest")
        yield host
    finally:
        host.close()


def show(host, *words, netns=None):
    return json.loads(host.run("ip", *(["-n", netns] if netns else []), "-j", *words).stdout)


def veths(host, netns=None):
    links = show(host, "address", "show", "type", "veth", netns=netns)
    return {link["ifname"]: link for link in links if link}


def next_hop(host, address):
    (route,) = show(host, "route", "get", address, netns="guest")
    return route["dev"], route.get("gateway")


def test_the_guest_gets_the_ports_nic_and_the_host_end_is_left_to_the_agent(host):
    vif = new_vif(mtu=1400, addresses=(V4, V6))
    host.call(driver.plug, vif, "guest")

    end, nic = veths(host)[vif.device], veths(host, "guest")["eth0"]
    assert (end["mtu"], end["addr_info"]) == (1400, [])
    assert "UP" not in end["flags"]
    assert "master" not in end
    assert (nic["address"], nic["mtu"]) == (vif.mac_address, 1400)
    addresses = {(a["local"], a["prefixlen"]) for a in nic["addr_info"] if a["scope"] == "global"}
    assert addresses == {("10.0.0.5", 24), ("fd10::5", 64)}


def test_packets_pass_once_the_host_end_is_up(host):
    vif = new_vif(addresses=(V4, V6))
    host.call(driver.plug, vif, "guest")
    host.ip(
        f"address add 10.0.0.1/24 dev {vif.device}",
        f"address add fd10::1/64 dev {vif.device} nodad",
        f"link set {vif.device} up",
        "address add 10.9.9.9/32 dev lo",
        "address add fd99::9/128 dev lo",
    )
    for beyond_the_gateway in ("10.9.9.9", "fd99::9"):
        host.run("ip", "netns", "exec", "guest", "ping", "-c1", "-w10", beyond_the_gateway)


def test_routes(host):
    routes = (
        HostRoute(destination="10.5.0.0/16", nexthop="10.0.0.9"),
        HostRoute(destination="10.6.0.0/16", nexthop="0.0.0.0"),
    )
    addresses = (
        Address(ip_address="10.0.0.5", prefix_length=24, gateway_ip="10.9.9.1", host_routes=routes),
        Address(ip_address="10.1.0.5", prefix_length=24, gateway_ip="10.1.0.1"),
        Address(
            ip_address="fd10::5",
            prefix_length=64,
            gateway_ip="fe80::1",
            host_routes=(HostRoute(destination="fd55::/64", nexthop="fd10::9"),),
        ),
    )
    host.call(driver.plug, new_vif(addresses=addresses), "guest")
    assert next_hop(host, "10.5.1.1") == ("eth0", "10.0.0.9")
    assert next_hop(host, "10.6.1.1") == ("eth0", None)
    assert next_hop(host, "10.7.1.1") == ("eth0", "10.9.9.1")
    assert next_hop(host, "fd55::1") == ("eth0", "fd10::9")
    assert next_hop(host, "fd77::1") == ("eth0", "fe80::1")


def test_a_guest_that_is_the_gateway_gets_no_route_through_itself(host):
    own = [Address(ip_address=a, prefix_length=24, gateway_ip=a) for a in ("10.0.0.1", "fd10::1")]
    host.call(driver.plug, new_vif(addresses=tuple(own)), "guest")
    assert show(host, "route", "show", "default", netns="guest") == []


def test_nics_take_the_first_free_name_and_the_first_keeps_the_default_route(host):
    other = Address(ip_address="10.1.0.5", prefix_length=24, gateway_ip="10.1.0.1")
    first, second, third = new_vif(addresses=(V4,)), new_vif(addresses=(other,)), new_vif()
    host.call(driver.plug, first, "guest")
    host.call(driver.plug, second, "guest")
    assert next_hop(host, "10.7.1.1") == ("eth0", "10.0.0.1")

    host.call(driver.unplug, first, "guest")
    assert next_hop(host, "10.7.1.1") == ("eth1", "10.1.0.1")
    host.call(driver.plug, third, "guest")
    macs = {name: nic["address"] for name, nic in veths(host, "guest").items()}
    assert macs == {"eth0": third.mac_address, "eth1": second.mac_address}


@pytest.mark.parametrize(("datapath", "offload"), [("netdev", "off"), ("system", "on")])
def test_checksum_offload_is_off_for_the_userspace_datapath_alone(host, datapath, offload):
    host.call(driver.plug, new_vif(details={"datapath_type": datapath}), "guest")
    features = host.run("ip", "netns", "exec", "guest", "ethtool", "-k", "eth0").stdout
    assert re.search(r"tx-checksumming: (\w+)", features)[1] == offload


def test_plugging_again_keeps_the_device_and_finishes_its_set_up(host):
    vif = new_vif(addresses=(V4, V6))
    host.call(driver.plug, vif, "guest")
    before = veths(host), veths(host, "guest")
    host.call(driver.plug, vif, "guest")
    assert (veths(host), veths(host, "guest")) == before

    host.run("ip", "-n", "guest", "link", "set", "eth0", "down")
    host.call(driver.plug, vif, "guest")
    assert veths(host)[vif.device]["ifindex"] == before[0][vif.device]["ifindex"]
    assert next_hop(host, "fd77::1") == ("eth0", "fd10::1")


def test_racing_calls_make_and_remove_each_nic_once(host):
    vifs = [new_vif() for _ in range(4)]
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda vif: host.call(driver.plug, vif, "guest"), vifs * 3))
        nics = veths(host, "guest")
        assert set(nics) == {"eth0", "eth1", "eth2", "eth3"}
        assert {nic["address"] for nic in nics.values()} == {vif.mac_address for vif in vifs}

        list(pool.map(lambda vif: host.call(driver.unplug, vif, "guest"), vifs * 3))
    assert veths(host) == veths(host, "guest") == {}


def test_a_failed_plug_leaves_nothing(host):
    too_small_for_ipv6 = new_vif(mtu=1000, addresses=(V4, V6))
    with pytest.raises(PlugError, match=too_small_for_ipv6.port_id):
        host.call(driver.plug, too_small_for_ipv6, "guest")
    assert veths(host) == veths(host, "guest") == {}


@pytest.mark.parametrize(
    ("instance", "message"),
    [
        ("nobody", "no network namespace 'nobody'"),
        ("../netns/guest", "neither a namespace's name nor"),
        ("", "neither a namespace's name nor"),
        ("quantum-dhcp-1", "kept for the agent's"),
        ("/run/netns/../netns/quantum-router-1", "kept for the agent's"),
        ("/proc/1/ns/uts", "not a network namespace"),
        ("/dev/null", "not a network namespace"),
    ],
)
def test_an_instance_that_is_no_network_namespace_is_refused(host, instance, message):
    with pytest.raises(PlugError, match=message):
        host.call(driver.plug, new_vif(), instance)
    assert veths(host) == {}


def test_a_guest_that_shares_its_hosts_network_is_refused(host):
    """As a container with the host's network does. The host would get the project's routes."""
    host.run("sh", "-c", "ip netns attach twin $$")
    with pytest.raises(PlugError, match="this host's own network"):
        host.call(driver.plug, new_vif(addresses=(V4,)), "twin")
    assert veths(host) == {}


def test_an_instance_may_be_a_path(host):
    vif = new_vif()
    host.call(driver.plug, vif, "/run/netns/guest")
    assert set(veths(host, "guest")) == {"eth0"}
    host.call(driver.unplug, vif, "guest")
    assert veths(host) == {}


def test_a_device_that_someone_else_made_is_neither_used_nor_removed(host):
    vif = new_vif()
    host.ip(f"link add {vif.device} type veth peer name eth0 address {vif.mac_address} netns guest")
    with pytest.raises(PlugError, match=f"already has a device {vif.device}"):
        host.call(driver.plug, vif, "guest")
    host.call(driver.unplug, vif, "guest")
    assert set(veths(host)) == {vif.device}


def test_another_guests_nic_is_neither_taken_nor_removed(host):
    vif = new_vif()
    host.ip("netns add other")
    host.call(driver.plug, vif, "other")
    with pytest.raises(PlugError, match="Unplug port"):
        host.call(driver.plug, vif, "guest")
    host.call(driver.unplug, vif, "guest")
    assert set(veths(host, "other")) == {"eth0"}


def test_a_namespace_that_lost_its_name_but_lives_on_gives_up_the_nic(host):
    kept, replaced = new_vif(), new_vif()
    for vif in (kept, replaced):
        host.call(driver.plug, vif, "guest")
    with host.call(open, "/run/netns/guest"):
        host.ip("netns del guest")
        host.call(driver.unplug, kept, "guest")
        assert set(veths(host)) == {replaced.device}

        host.ip("netns add guest")
        host.call(driver.plug, replaced, "guest")
        assert veths(host, "guest")["eth0"]["address"] == replaced.mac_address


def test_unplugging_from_a_guest_that_has_gone_succeeds(host):
    vif = new_vif()
    host.call(driver.plug, vif, "guest")
    host.ip("netns del guest")
    wait_for(lambda: not veths(host), "the pair to go with the namespace")
    host.call(driver.unplug, vif, "guest")


def test_the_description_makes_the_same_nic(host):
    vif = new_vif(mtu=1400)
    host.run(*shlex.split(driver.describe(vif)), "netns", "guest")
    nic = veths(host, "guest")["eth0"]
    assert (nic["address"], nic["mtu"]) == (vif.mac_address, 1400)
    assert veths(host)[vif.device]["mtu"] == 1400
