"""Break one thing at a time. `why` must name it, and its mend must let real packets through."""

import json
import socket
from contextlib import ExitStack
from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest

from quantum.lab.places import Part
from quantum.lab.probes import Capture, ping
from tests.lab import asking, gateways
from tests.lab.asking import OWNED, PROJECT, Asker
from tests.support.dhcp import dnsmasqs
from tests.support.servers import quantum
from tests.support.waiting import wait_for

DOCKER = "table ip filter { chain FORWARD { type filter hook forward priority 0; policy drop; }; }"
SLAAC = {"ipv6_ra_mode": "slaac", "ipv6_address_mode": "slaac"}


@pytest.fixture(scope="module")
def openstack():
    with asking.openstack() as run:
        yield run


@pytest.fixture
def undo(each_lab):
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def why(each_lab, openstack, undo):
    asker = Asker(each_lab, openstack)
    undo.enter_context(asker.member)
    return asker


def listen(undo, guest):
    listener = undo.enter_context(guest.socket(socket.AF_INET6))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("", 22))
    listener.listen()
    return listener


def connects(source, address, seconds=0.5):
    with source.socket() as client:
        client.settimeout(seconds)
        return client.connect_ex((address, 22)) == 0


def rules(undo, place, text, *prefix):
    """Load a table. Gives a function that takes it away, which the test's end does too."""
    place.run(*prefix, "nft", "-f", "-", input=f"{text}\n")

    def remove():
        place.run(*prefix, "nft", "delete", "table", *text.split()[1:3], check=False)

    undo.callback(remove)
    return remove


def move_tap(guest, bridge):
    """The kernel frees it first, and an agent that saw only that much would wire it again."""
    guest.host.agent.signal(SIGSTOP)
    try:
        guest.host.ip(f"link set {guest.device} master {bridge}")
    finally:
        guest.host.agent.signal(SIGCONT)


def dropping(match):
    return (
        f"table bridge cut {{ chain c {{ type filter hook forward priority 0; {match} drop; }}; }}"
    )


@pytest.fixture
def pair(why, undo):
    """db on host2 reaches web on host1, at TCP port 22."""
    network = why.network("10.0.0.0/24", trunk=True)
    web, db = (why.guest(n, network, h) for n, h in zip(("web", "db"), why.lab.hosts, strict=False))
    listener = listen(undo, web)

    def works():
        found = why.clear("web", "db", tcp=22)
        wait_for(lambda: connects(db, web.address), "a real connection")
        return found

    return network, web, db, listener, works


def test_faults_of_ports_hosts_and_devices(why, undo, pair):
    network, web, db, _, works = pair
    lab, api, host, question = why.lab, why.lab.api, web.host, ("web", "db", 22)
    if lab.switch == "linuxbridge":
        wrong = why.guest("mail", why.network("10.9.0.0/24"), host, static=True).vif.segment.bridge
    devices = host.run("ls", "/sys/class/net").stdout
    works()

    for kind, id, words in [
        ("port", web.port_id, "port of web"),
        ("network", network["id"], "Net"),
    ]:
        api.update(kind, id, admin_state_up=False)
        assert why.finds("port", words, *question).cause.endswith("is disabled.")
        why.mend()
        works()

    api.update("port", web.port_id, {"binding:host_id": "compute9"})
    wait_for(lambda: web.device in str(api.list("agent", host=host.name)), "the stray")
    why.finds("host", "No agent has registered host 'compute9'", *question)
    why.mend()
    works()

    api.update("port", web.port_id, {"binding:host_id": db.host.name})
    wait_for(lambda: web.device in str(api.list("agent", host=host.name)), "the stray")
    why.finds("device", f"but its device is on {host.name}", "web")
    why.mend()
    works()

    host.agent.stop(SIGKILL)
    why.finds("host", "The agent of host1", *question)
    why.mend()
    works()

    if lab.switch == "ovs":
        undo.callback(host.run, "ovs-vsctl", "--if-exists", "del-br", "other")
        other = "add-br other -- set bridge other datapath_type=netdev fail_mode=secure"
        move = f"{other} -- del-port {web.device} -- add-port other {web.device}"
        host.run("ovs-vsctl", *move.split())
    else:
        undo.callback(host.run, "ip", "link", "del", "other", check=False)
        host.ip("link add other type bridge")
        move_tap(web, "other")
    assert "bridge" in why.finds("device", f"On host1, {web.device}", *question).cause
    why.mend()
    works()
    host.run(*(["ovs-vsctl", "del-br"] if lab.switch == "ovs" else ["ip", "link", "del"]), "other")

    # The wrong VLAN. On Linux bridges that is another network's bridge. The flows read no tag.
    if lab.switch == "ovs":
        host.run("ovs-vsctl", "set", "port", web.device, "tag=999")
        assert connects(db, web.address, 10)
    else:
        move_tap(web, wrong)
        why.finds("device", f"is on {wrong}, another network's bridge", *question)
        why.mend()
        works()

    # What the agent puts right by itself is no cause, but an admin is told of it.
    if lab.switch == "ovs":
        host.run("ovs-ofctl", "del-flows", "br-int", f"in_port={web.device}")
    else:
        host.run("nft", "flush", "set", "bridge", "quantum_gate", "members")
    assert "It has just made repairs: Something changed" in str(works())

    web.ip("link set eth0 down")
    why.finds("device", "The link of web is down", *question)
    web.stop()
    why.finds("device", "The device of web is missing from host1", *question)
    web.start()
    listen(undo, web)
    works()
    wait_for(lambda: host.run("ls", "/sys/class/net").stdout == devices, "the probes' legs to go")


def test_faults_between_hosts(why, undo, pair):
    network, web, db, _, works = pair
    lab, host, question = why.lab, web.host, ("web", "db", 22)
    undo.callback(lab.trunk.ip, "link set host1 mtu 9000 up")
    undo.callback(host.ip, "link set eth1 mtu 1500")

    lab.trunk.ip("link set host1 down")
    why.finds("uplink", "On host1, the uplink eth1 has no carrier", *question)
    lab.trunk.ip("link set host1 up")
    works()

    vlan = network["provider:segmentation_id"]
    restore = rules(undo, lab.trunk, dropping(f"vlan id {vlan}" if vlan else ""))
    way = f"VLAN {vlan}" if vlan else "The flat network on physnet1"
    why.finds("trunk", f"{way} does not pass between host2 and host1", *question)
    restore()

    host.ip("link set eth1 mtu 1300")
    why.finds("uplink", "is above the 1300 of its uplink", *question)
    why.mend()
    works()

    if lab.switch == "linuxbridge":
        for table in (DOCKER, DOCKER.replace("policy drop", "counter drop")):
            restore = rules(undo, host, table)
            assert not connects(db, web.address, 0.1)
            why.finds("firewall", "in chain FORWARD of table ip filter", *question)
            why.mend()
            works()
            restore()

    lab.trunk.ip("link set host1 mtu 1400")
    why.finds("mtu", "has an MTU of 1500, but", *question)
    why.mend()
    works()
    mtu = lab.api.get("network", network["id"])["mtu"]
    assert 1390 <= mtu <= 1404, "a veth lets a tag's four bytes more by"
    assert ping(db, web.address, size=mtu - 28)


def test_faults_of_tunnels(why, undo):
    lab = why.lab
    network = why.network(
        "10.0.0.0/24", subnet={"distributed": False}, **{"provider:plugin": "vxlan"}
    )
    for name, host in zip(("web", "db"), lab.hosts, strict=False):
        why.guest(name, network, host)
    restore = rules(undo, lab.management, dropping("udp dport 4789"))
    found = why.finds("trunk", "does not pass between host", "web", "db")
    assert "UDP port 4789" in str(found)
    restore()
    why.clear("web", "db")


def test_faults_of_addresses_and_guests(why, undo, pair):
    network, web, _, listener, works = pair
    api, host, question = why.lab.api, web.host, ("web", "db", 22)

    listener.close()
    why.finds("guest", "Nothing in web listens on TCP port 22", *question)
    why.finds("guest", "Nothing in web listens on UDP port 53", "web", "db", udp=53)
    listen(undo, web)
    inside = "table inet own { chain c { type filter hook input priority 0; tcp dport 22 drop; }; }"
    restore = rules(undo, web, inside)
    why.finds("guest", "gets TCP port 22, but does not answer", *question)
    restore()

    web.ip("link set eth0 address 02:00:00:00:00:77")
    why.finds("address", "uses the MAC 02:00:00:00:00:77", *question)
    web.ip(f"link set eth0 address {web.mac}")

    web.ip("address flush dev eth0", "address add 10.0.0.77/24 dev eth0")
    why.finds("address", f"uses 10.0.0.77, but its port has {web.address}", *question)

    web.ip("address flush dev eth0")
    web.eth0.clients[4].stop(SIGKILL)
    (subnet_id,) = network["subnets"]
    api.update("subnet", subnet_id, enable_dhcp=False)
    why.finds("address", "Subnet 10.0.0.0/24 has no DHCP", *question)
    why.mend()
    api.update("port", web.port_id, fixed_ips=[{"ip_address": "10.0.0.9"}])
    why.finds("address", "web has never asked for a lease", *question)
    api.update("port", web.port_id, fixed_ips=[{"ip_address": web.address}])
    web.start()
    works()

    space = ["ip", "netns", "exec", f"quantum-dhcp-{web.vif.segment.id}"]
    squatter = Part(host, "squatter", [*space, "busybox", "nc", "-ll", "-p", "53", "-e", "true"])
    undo.callback(squatter.stop)

    def squats():
        if running := dnsmasqs(host).get(web.vif.segment.id):
            host.run("kill", "-KILL", *map(str, running), check=False)
        if not squatter.running and not dnsmasqs(host):
            squatter.start()
        return squatter.running and "busybox" in host.run(*space, "ss", "-ltnp").stdout

    wait_for(squats, "dnsmasq's port to be taken")
    why.finds("dhcp", "port 53: Address already in use", *question)
    squatter.stop()
    works()


def test_faults_of_security_groups(why, pair):
    _, web, db, _, works = pair
    api, question = why.lab.api, ("web", "db", 22)
    closed = api.create("security_group", name="closed", **OWNED)
    for rule in closed["security_group_rules"]:
        api.delete("security_group_rule", rule["id"])

    api.update("port", web.port_id, security_groups=[closed["id"]])
    with Capture(web, "eth0") as frames:
        why.finds("ingress", f"lets TCP port 22 in from {db.address}", *question)
        why.mend()
        api.update("port", db.port_id, security_groups=[closed["id"]])
        why.finds("egress", "No egress rule of db's security groups", *question)
    assert frames, "it was asked for its address"
    assert not [f for f in frames if (f.ethertype, f.payload[9]) == (0x0800, socket.IPPROTO_TCP)]
    why.mend()
    works()

    api.update("port", web.port_id, security_groups=[])
    why.finds("ingress", "No ingress rule of web's security groups", *question)
    why.mend()
    works()


def test_each_mend_leads_on_until_outside_gets_in(why, undo):
    lab, api, outside = why.lab, why.lab.api, why.lab.outside
    lab.public()
    web = why.guest("web", why.network("10.0.0.0/24"), lab.hosts[0])
    listen(undo, web)

    why.finds("interface", "No router has an interface on subnet 10.0.0.0/24", "web", tcp=22)
    why.mend()
    (router,) = api.list("router")
    api.update("router", router["id"], external_gateway_info={})
    why.finds("external", "has no external gateway", "web", tcp=22)
    why.finds("external", "has no external gateway", "outside", "web")
    why.mend()
    why.finds("floating", "web has no floating IP", "web", tcp=22)
    why.mend()
    why.finds("ingress", "lets TCP port 22 in from anywhere", "web", tcp=22)
    why.mend()
    (floating,) = (each["floating_ip_address"] for each in api.list("floatingip"))
    why.clear(floating, outside.beyond, 22)
    by_fixed = why.ask(why.member, web.address, tcp=22).steps
    assert any(step.text.endswith(f"not tried. Connect to {floating}.") for step in by_fixed)
    wait_for(lambda: connects(outside, floating), "a real connection")

    why.finds("route", "Nothing answers at 203.0.113.99 on the external", "203.0.113.99", "web")
    outside.ip("address add 203.0.113.99/24 dev eth0")
    why.clear("203.0.113.99", "web", unchecked=["beyond"])
    held = gateways.edge_addresses(lab)["host1"]  # By a port that the member cannot see.
    wait_for(lambda: why.ask(why.member, held, "web").reachable, "no fault")

    api.update("floatingip", api.list("floatingip")[0]["id"], port_id=None)
    why.finds("floating", "web has no floating IP", "web", tcp=22)
    why.mend()
    (spare,) = api.list("floatingip")
    assert (spare["floating_ip_address"], spare["port_id"]) == (floating, web.port_id)
    why.clear("web", tcp=22)

    outside.ip("link set eth0 arp off")
    why.finds("upstream", "203.0.113.1, does not answer", "web", tcp=22)
    outside.ip("link set eth0 arp on")

    rules(undo, web.host, DOCKER, "ip", "netns", "exec", f"quantum-router-{router['id']}")
    why.finds("firewall", "in chain FORWARD of table ip filter", "web", tcp=22)
    why.mend()
    why.clear("web", tcp=22)
    wait_for(lambda: connects(outside, floating), "a real connection")

    env = {"QUANTUM_URL": lab.url, "QUANTUM_TOKEN": why.token}
    clear = quantum("why", "web", "--tcp", 22, "--timeout", 20, **env)
    assert (clear.returncode, clear.stdout.splitlines()[-1]) == (0, "No fault was found.")
    shut = quantum("why", web.address, "--udp", 53, "--timeout", 20, "--json", **env)
    assert shut.returncode == 1
    assert list(answer := json.loads(shut.stdout)) == ["reachable", "cause", "fix", "steps"]
    assert "--protocol udp --dst-port 53" in answer["fix"]


@pytest.mark.parametrize("each_lab", ["ovs"], indirect=True)
def test_faults_of_routers(why, undo):
    lab, api = why.lab, why.lab.api
    front, back = why.network("10.1.0.0/24"), why.network("10.2.0.0/24")
    router = gateways.router(lab, front, **OWNED)
    web = why.guest("web", front, lab.hosts[0], static=True)
    db = why.guest("db", back, lab.hosts[0], static=True)
    listen(undo, db)

    why.finds("interface", "has no interface on subnet 10.2.0.0/24", "db", "web", 22)
    why.mend()
    api.update("router", router["id"], admin_state_up=False)
    why.finds("router", "is disabled", "db", "web", 22)
    why.mend()
    why.clear("db", "web", 22)
    assert connects(web, db.address, 10)


def test_a_healthy_path_is_clear_in_every_gateway_mode(why, undo):
    lab, api, (host1, host2, _) = why.lab, why.lab.api, why.lab.hosts
    front = why.network("10.1.0.0/24", "2001:db8:1::/64", subnet=SLAAC, trunk=True)
    back = why.network("10.2.0.0/24", "2001:db8:2::/64")
    router = gateways.router(lab, front, back, **OWNED)
    web, db = why.guest("web", front, host1), why.guest("db", back, host2, static=True)
    wired = lab.trunk_guest(lab.port(front, name="wired", **OWNED))
    lab.allow(project_id=PROJECT)
    listen(undo, web)
    floating = gateways.float_to(lab, web.port_id, **OWNED)["floating_ip_address"]
    for mode, fields in gateways.MODES.items():
        api.update("router", router["id"], {"ha": False, **fields})
        assert ping(lab.outside, floating)
        assert f"({mode}) is running" in str(why.clear("web", tcp=22))
        why.clear("web", "db", 22)
        why.clear(gateways.ipv6(web), "db", 22)
        why.clear(floating, "db", 22)
        why.clear(lab.outside.beyond, "db", unchecked=["beyond"])
    why.clear(gateways.ipv6(web), "outside", 22, unchecked=["beyond"])
    why.clear("web", unchecked=["ingress"])
    why.clear(wired.address, "db", unchecked=["trunk", "guest"])
    assert connects(db, floating, 10)


@pytest.mark.parametrize("mode", ["single", "distributed"], ids=["hardware", "hybrid"])
def test_a_healthy_path_is_clear_beside_a_gateway_that_is_not_ours(why, undo, mode):
    lab = why.lab
    network = why.network("10.1.0.0/24", trunk=True)
    hardware = lab.hardware_gateway(network)
    router = gateways.router(lab, mode=mode, **OWNED)
    gateways.attach(lab, router, port_id=lab.port(network, **OWNED)["id"])
    web = why.guest("web", network, lab.hosts[0])
    lab.allow(project_id=PROJECT)
    listen(undo, web)
    floating = gateways.float_to(lab, web.port_id, **OWNED)["floating_ip_address"]
    why.clear("web", tcp=22)
    why.clear("outside", "web", unchecked=["beyond"])
    assert connects(lab.outside, floating, 10)
    if mode == "single":
        hardware.stop()
        why.finds("gateway", "Nothing answers at 10.1.0.1", "outside", "web")


def test_an_instance_with_two_ways_out_is_walked_by_the_nic_that_it_prefers(why, undo):
    lab, networks = why.lab, [why.network(f"10.{n}.0.0/24") for n in (1, 2)]
    for network in networks:
        gateways.router(lab, network, mode="single", **OWNED)
    ports = [
        lab.port(network, device_id="vm", preferred_gateway=preferred, **OWNED)
        for network, preferred in zip(networks, (False, True), strict=True)
    ]
    guest = lab.guest(ports, lab.hosts[0])
    lab.allow(project_id=PROJECT)
    listen(undo, guest)
    gateways.float_to(lab, ports[1]["id"], **OWNED)
    assert why.clear("outside", "vm", unchecked=["beyond"]).steps[0].title == "vm, 10.2.0.2"
    assert why.clear("vm", tcp=22).steps[0].title == "vm, 10.2.0.2"
