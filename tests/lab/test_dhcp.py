"""DHCP and names as guests meet them, on both switches."""

import socket
from ipaddress import IPv4Address

from quantum.lab.probes import Capture, arp_replies
from quantum.lab.processes import wait_until
from tests.agent.devices import links
from tests.support.dhcp import (
    ACK,
    OFFER,
    REQUEST,
    ask,
    dnsmasqs,
    inform6,
    look_up,
    replies,
    routes,
    traces,
)
from tests.support.waiting import wait_for

CIDRS = ("10.0.0.0/24", "fd10::/64")
METADATA = "198.19.255.254/32"


def modes(mode):
    return {"ipv6_ra_mode": mode, "ipv6_address_mode": mode}


def resolved(guest, name):
    lines = guest.run("getent", "ahosts", name, check=False).stdout.splitlines()
    return {line.split()[0] for line in lines}


def name_of(guest, address):
    return guest.run("getent", "hosts", address, check=False).stdout.split()[1:2]


def in_state(lab, state):
    return {port["id"] for port in lab.api.list("port", dhcp_state=state) if port["device_id"]}


def test_two_projects_with_one_cidr_have_their_own_addresses_and_names(each_lab):
    lab = each_lab
    host1, host2, _ = lab.hosts
    stateful = modes("dhcpv6-stateful")
    red = lab.trunk_network(*CIDRS, project_id="red", subnet=stateful)
    blue = lab.network(*CIDRS, project_id="blue", dns_domain="blue.test.", subnet=modes("slaac"))
    web, blue_db = lab.guest(red, host1, "web"), lab.guest(blue, host1, "db")
    running = dnsmasqs(host1)
    db = lab.guest(lab.port(red, dns_name="db"), host2)
    blue_app, esx = lab.guest(blue, host2, "app"), lab.trunk_guest(red, "esx")
    lab.guest(red, host1, "late")
    assert dnsmasqs(host1) == running, "adding a port must restart nothing"
    assert web.address == blue_db.address

    for asker in (web, db, esx):
        for name, guest in {"web": web, "db.internal": db, "esx": esx}.items():
            assert resolved(asker, name) == set(guest.addresses)
        assert [name_of(asker, address) for address in db.addresses] == [["db.internal"]] * 2
        assert not resolved(asker, "app") | resolved(asker, "app.blue.test")
    assert resolved(blue_app, "db") == set(blue_db.addresses)
    assert name_of(blue_app, web.address) == ["db.blue.test"]
    assert not resolved(blue_app, "web") | resolved(blue_app, "web.internal")
    lab.api.update("port", db.port_id, dns_name="store")
    wait_for(lambda: resolved(web, "store") == set(db.addresses), "the new name")
    assert not resolved(web, "db")

    # Every host hears these broadcasts. A server that did not know the guest would refuse it.
    answered_by = {}
    if lab.switch == "linuxbridge":  # Open vSwitch in userspace needs it off.
        assert "tx-checksumming: on" in web.run("ethtool", "-k", "eth0").stdout
    for guest in (web, db, esx):
        (offer,) = ask(guest, guest.mac, linger=0.1)
        (ack,) = ask(guest, guest.mac, REQUEST, holding=guest.address, linger=0.1)
        assert (offer.kind, ack.kind, ack.address) == (OFFER, ACK, guest.address)
        assert offer.checksum_is_valid
        assert ack.checksum_is_valid
        assert len(arp_replies(guest, guest.eth0.lease()["serverid"], guest.address)) == 1
        answered_by[guest] = ack.source
    assert len(set(answered_by.values())) == 3
    assert ask(esx, "fa:16:3e:00:00:99", REQUEST, holding="10.0.0.99", seconds=0.2) == []

    lab.server.daemon.stop()
    for guest in (web, db, esx, blue_app):
        assert guest.eth0.renew()
        assert guest.eth0.lease()["ip"] == guest.address
    assert resolved(esx, "web") == set(web.addresses)
    lab.server.daemon.start()

    for guest in lab.guests:
        guest.remove()
    lab.api.delete("port", db.port_id)
    wait_for(lambda: not any(map(traces, lab.hosts)), "namespaces, processes and files to go")


def test_a_guest_is_told_what_its_subnet_and_its_port_say(each_lab):
    lab, host = each_lab, each_lab.hosts[0]
    settings = {
        "dns_nameservers": ["10.0.0.53", "10.0.0.54"],
        "host_routes": [{"destination": "172.16.0.0/12", "nexthop": "10.0.0.9"}],
    }
    first = lab.network("10.0.0.0/24", mtu=1400, subnet=settings)
    second, closed = (
        lab.network("10.1.0.0/24", subnet={"dns_nameservers": ["0.0.0.0"]}),
        lab.network("10.2.0.0/24", subnet={"gateway_ip": None}),
    )
    boot = [{"opt_name": "bootfile-name", "opt_value": "boot\\new.efi"}]
    ports = [
        lab.port(first, dns_name="web", extra_dhcp_opts=boot),
        lab.port(second, preferred_gateway=True),
    ]
    guest = lab.guest([*ports, closed], host)

    told = {"router": "10.0.0.1", "dns": "10.0.0.53 10.0.0.54", "mtu": "1400", "hostname": "web"}
    told |= {"domain": "internal", "search": "internal", "mask": "24"}
    assert told.items() <= guest.eth0.lease().items()
    (offer,) = ask(guest, guest.mac)
    assert offer.options[51] == (86400).to_bytes(4)
    assert offer.options[67] == b"boot\\new.efi\0"
    assert routes(offer.options[121]) == {
        "0.0.0.0/0": "10.0.0.1",
        "172.16.0.0/12": "10.0.0.9",
        METADATA: "10.0.0.254",
    }
    assert "dns" not in guest.interfaces[1].lease()
    last = guest.interfaces[2].lease()
    assert ("router" in last, last["dns"]) == (False, "10.2.0.254")
    assert last["staticroutes"] == f"{METADATA} 10.2.0.254"

    def way_out(*words):
        return guest.run("ip", "route", "get", "192.0.2.1", *words).stdout.split()[2]

    assert (way_out(), way_out("oif", "eth0")) == ("10.1.0.1", "10.0.0.1")

    running = dnsmasqs(host)
    lab.api.update("subnet", first["subnets"][0], dns_nameservers=[])
    lab.api.update("port", guest.port_id, extra_dhcp_opts=[{**boot[0], "opt_value": None}])
    wait_for(lambda: 67 not in ask(guest, guest.mac)[0].options, "the option to go")
    assert guest.eth0.renew()
    assert guest.eth0.lease()["dns"] == "10.0.0.254"
    assert dnsmasqs(host) == running


def test_each_ipv6_mode_gives_what_it_should_and_no_default_route(each_lab):
    lab, host = each_lab, each_lab.hosts[0]
    quiet = {"ipv6_address_mode": "dhcpv6-stateful"}
    kinds = [*map(modes, ("slaac", "dhcpv6-stateless", "dhcpv6-stateful")), quiet]
    cidrs = ["fd00::/64", "fd01::/64", "fd02::/64", "fd03::/48"]
    networks = [lab.network(c, mtu=1400, subnet=k) for c, k in zip(cidrs, kinds, strict=True)]
    boot = {"server-ip-address": "fd02::66", "bootfile-name": "new boot.efi"}
    options = [{"opt_name": name, "opt_value": value} for name, value in boot.items()]
    booting = lab.port(networks[2], dns_name="six", extra_dhcp_opts=options)
    guest = lab.guest([*networks[:2], booting, networks[3]], host, "six")
    assert inform6(guest, guest.interfaces[2], 59) == b"tftp://[fd02::66]/new%20boot.efi"

    for nic, network, flags in zip(guest.interfaces, networks, (0, 0x40, 0xC0, None), strict=True):
        (own,) = lab.api.list("port", network_id=network["id"], device_owner="network:dhcp")
        server = own["fixed_ips"][0]["ip_address"]
        if flags != 0:
            assert nic.lease(6)["new_dhcp6_name_servers"] == server
            assert nic.lease(6)["new_dhcp6_domain_search"] == "internal."
        with guest.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as line:
            line.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, nic.name.encode())
            line.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
            capture = Capture(guest, nic.name)

            def advertisements(capture=capture):
                packets = [f.payload for f in capture.read() if f.ethertype == 0x86DD]
                return [packet[40:] for packet in packets if (packet[6], packet[40]) == (58, 134)]

            with capture:
                line.sendto(bytes([133]) + bytes(7), ("ff02::2", 0))
                if flags is None:
                    assert not wait_until(advertisements, 0.2)
                    continue
                heard = wait_for(advertisements, "an advertisement")[0]
        assert (heard[5] & 0xC0, heard[6:8]) == (flags, b"\0\0")
        assert bytes([5, 1, 0, 0]) + (1400).to_bytes(4) in heard
        assert socket.inet_pton(socket.AF_INET6, server) in heard
        for name in ("six", "host-" + nic.addresses[0].replace(":", "-")):
            assert look_up(guest, server, f"{name}.internal") == "NODATA"
    held = guest.run("ip", "-6", "-o", "address", "show", "scope", "global").stdout.splitlines()
    assert [line.split()[3].split("/")[0] for line in held] == [
        nic.addresses[0] for nic in guest.interfaces
    ]
    assert guest.run("ip", "-6", "route", "show", "default").stdout == ""


def test_a_subnet_that_had_no_address_to_spare_is_served(each_lab):
    lab = each_lab
    pool = [{"start": "10.0.0.5", "end": "10.0.0.5"}]
    network = lab.network("10.0.0.0/24", subnet={"enable_dhcp": False, "allocation_pools": pool})
    port = lab.port(network, dns_name="only")
    lab.api.update("subnet", network["subnets"][0], enable_dhcp=True)
    guest = lab.guest(port, lab.hosts[0])

    lease = guest.eth0.lease()
    server = IPv4Address(lease["serverid"])
    assert (server.is_link_local, server.packed[2] <= 128) == (True, True)
    assert (lease["ip"], lease["router"], lease["dns"]) == ("10.0.0.5", "10.0.0.1", str(server))
    assert f"{METADATA} {server}" in lease["staticroutes"]
    assert resolved(guest, "only") == {"10.0.0.5"}
    with Capture(guest, "eth0") as frames:
        assert guest.eth0.renew()
    assert {reply.kind for reply in replies(frames)} == {ACK}

    guest.remove()
    lab.api.delete("port", port["id"])


def test_a_subnet_that_is_not_distributed_is_served_by_its_network_host(each_lab):
    lab = each_lab
    network = lab.network("10.0.0.0/24", subnet={"distributed": False})
    guests = [lab.guest(network, host, f"on-{host}") for host in lab.hosts]

    assert [bool(dnsmasqs(host)) for host in lab.hosts] in (
        [False, True, False],
        [False, False, True],
    )
    assert [len(ask(guest, guest.mac, linger=0.1)) for guest in guests] == [1, 1, 1]
    assert resolved(guests[0], "on-host3") == {guests[2].address}
    wait_for(lambda: in_state(lab, "leased") == {guest.port_id for guest in guests}, "the leases")

    lab.api.update("subnet", network["subnets"][0], distributed=True)
    wait_for(lambda: all(map(dnsmasqs, lab.hosts)), "each host to serve")
    for guest in guests:  # Two of them now renew with a server that gave them nothing.
        answers = wait_for(lambda g=guest: ask(g, g.mac, REQUEST, holding=g.address, seconds=0.3))
        assert {(answer.kind, answer.address) for answer in answers} == {(ACK, guest.address)}
        assert guest.eth0.renew()


def test_a_guest_on_the_trunk_follows_its_dhcp_to_another_network_host(each_lab):
    lab = each_lab
    guest = lab.trunk_guest(lab.trunk_network("10.0.0.0/24"), "esx")
    server = guest.eth0.lease()["dns"]
    first, second = sorted(lab.network_hosts, key=lambda host: not dnsmasqs(host))
    assert look_up(guest, server, "esx") == guest.address

    (agent,) = lab.api.list("agent", host=first.name)
    first.stop()
    lab.api.delete("agent", agent["id"])
    # Nothing is broadcast meanwhile, so the trunk must be told where the server now is.
    wait_for(lambda: look_up(guest, server, "esx", seconds=0.2) == guest.address, "an answer")
    assert dnsmasqs(second)
    assert len(ask(guest, guest.mac, REQUEST, holding=guest.address, linger=0.1)) == 1
    with Capture(guest, "eth0") as frames:
        assert guest.eth0.renew()
    assert {reply.kind for reply in replies(frames)} == {ACK}

    # No guest ever ran on this host, and it sleeps through the network's end.
    second.agent.stop()
    guest.remove()
    lab.api.delete("network", guest.vif.network_id)
    assert traces(second)
    second.agent.start()
    wait_for(lambda: not traces(second), "its DHCP to go")
    wait_for(lambda: not [name for name in links(second) if name[0] == "q"], "its devices to go")
