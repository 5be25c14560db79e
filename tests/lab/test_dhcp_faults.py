"""Leases and dnsmasq while things go wrong. None of it depends on the switch."""

import socket
from contextlib import ExitStack
from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest

from quantum.lab.places import Part
from quantum.lab.probes import Capture, ping
from tests.support.dhcp import ACK, REQUEST, ask, dnsmasqs, look_up, replies, traces
from tests.support.labs import PATIENCE
from tests.support.waiting import wait_for

STATEFUL = {"ipv6_ra_mode": "dhcpv6-stateful", "ipv6_address_mode": "dhcpv6-stateful"}


def segment_of(guest):
    return guest.vif.segment.id


def folder_of(guest):
    return guest.host.holder.proc / "root/run/quantum-dhcp" / segment_of(guest)


def kill_dnsmasq(guest):
    guest.host.run("kill", "-KILL", *map(str, dnsmasqs(guest.host)[segment_of(guest)]))
    wait_for(lambda: segment_of(guest) not in dnsmasqs(guest.host), "dnsmasq to end")


def port_of(lab, guest):
    return lab.api.get("port", guest.port_id)


def test_leases_are_listed_by_state_even_if_they_changed_while_the_agent_was_away(lab):
    host, network = lab.hosts[0], lab.network("10.0.0.0/24")
    steady, leaving, back = (lab.guest(network, host) for _ in range(3))
    silent = lab.guest(network, host, static=True)

    def states():
        listed = {
            port["name"]: state
            for state in ("never", "leased", "released", "expired")
            for port in lab.api.list("port", dhcp_state=state)
        }
        return [listed[guest.name] for guest in (steady, leaving, back, silent)]

    wait_for(lambda: states() == ["leased", "leased", "leased", "never"], "the leases")
    back.eth0.release()
    wait_for(lambda: states() == ["leased", "leased", "released", "never"], "the release")
    before, running = port_of(lab, steady), dnsmasqs(host)

    host.agent.stop(SIGKILL)
    leaving.eth0.release()
    assert back.eth0.renew()
    host.agent.start()
    wait_for(lambda: states() == ["leased", "released", "leased", "never"], "what was missed")
    assert dnsmasqs(host) == running
    after = port_of(lab, steady)
    assert after["revision_number"] == before["revision_number"], "its status must not flap"

    def renewal_shows():
        assert steady.eth0.renew()
        return port_of(lab, steady)["dhcp_expires_at"] > after["dhcp_expires_at"]

    wait_for(renewal_shows, "a renewal to be reported")


@pytest.mark.parametrize("agent_is_away", [False, True])
def test_a_stale_lease_does_not_block_the_next_owner(lab, agent_is_away):
    host, network = lab.hosts[0], lab.network("10.0.0.0/24", "fd10::/64", subnet=STATEFUL)
    bystander, old = lab.guest(network, host), lab.guest(network, host)
    running, fixed_ips = dnsmasqs(host), port_of(lab, old)["fixed_ips"]

    if agent_is_away:
        host.agent.stop()
    old.remove()
    port = lab.port(network, host, fixed_ips=fixed_ips)
    host.agent.start()
    lab.api.wait_for(port["id"], "ready")
    assert lab.api.get("port", port["id"])["dhcp_state"] == "never"
    new = lab.guest(port, host)
    assert new.addresses == old.addresses
    assert dnsmasqs(host) == running, "the other guests must not be interrupted"

    wait_for(lambda: port_of(lab, new)["dhcp_state"] == "leased", "the new lease")
    with Capture(bystander, "eth0") as frames:  # The old owner's release, coming late.
        release = bytes([54, 4]) + socket.inet_aton("10.0.0.254")
        ask(bystander, old.mac, 7, holding=old.address, options=release, seconds=0)
        assert bystander.eth0.renew()
    assert {reply.kind for reply in replies(frames)} == {ACK}
    wait_for(lambda: f"{new.mac} {new.address}" in (folder_of(new) / "leases").read_text())
    assert port_of(lab, new)["dhcp_state"] == "leased"
    assert ping(bystander, new.address)


def test_no_name_of_a_port_reaches_dnsmasq(lab):
    names = ["my vm", "a?", "_x", "a,b", "a" * 70, "réseau 网", "a\nb,10.0.0.9"]
    network = lab.network("10.0.0.0/24")
    ports = [lab.port(network, lab.hosts[0], name=name) for name in names]
    guest = lab.guest(ports, lab.hosts[0])
    for name, port, nic in zip(names, ports, guest.interfaces, strict=True):
        assert lab.api.get("port", port["id"])["name"] == name
        assert nic.lease()["ip"] == port["fixed_ips"][0]["ip_address"]
    hosts = (folder_of(guest) / "hosts").read_text()
    assert (hosts.count("\n"), [name for name in names if name in hosts]) == (len(names), [])


def test_a_dnsmasq_that_keeps_a_released_lease_is_replaced(lab):
    host, network = lab.hosts[0], lab.network("10.0.0.0/24")
    bystander, old = lab.guest(network, host), lab.guest(network, host)
    leases = folder_of(old) / "leases"
    wait_for(lambda: old.mac in leases.read_text(), "its lease")
    host.run("kill", "-STOP", *map(str, dnsmasqs(host)[segment_of(old)]))
    old.remove()
    noticed = f"keeps a stale lease on {old.address}"
    wait_for(lambda: noticed in host.agent.log.read_text(), "the agent to notice", PATIENCE)
    wait_for(lambda: old.mac not in leases.read_text(), "the lease to go")
    answers = wait_for(
        lambda: ask(bystander, bystander.mac, REQUEST, holding=bystander.address, seconds=0.3)
    )
    assert {answer.kind for answer in answers} == {ACK}


def test_a_guest_that_comes_back_as_another_ipv6_client_gets_its_address_and_options(lab):
    option = {"opt_name": "dns-server", "opt_value": "fd10::53", "ip_version": 6}
    port = lab.port(lab.network("fd10::/64", subnet=STATEFUL), extra_dhcp_opts=[option])
    guest = lab.guest(port, lab.hosts[0])
    first = guest.eth0.lease(6)
    assert first["new_dhcp6_name_servers"] == "fd10::53"

    def is_another_client():
        assert guest.eth0.renew(6)
        return guest.eth0.lease(6)["new_dhcp6_client_id"] != first["new_dhcp6_client_id"]

    lab.api.update("port", port["id"], extra_dhcp_opts=[{**option, "opt_value": None}])
    wait_for(is_another_client, "a client whose id, which holds the time, is new")
    assert guest.eth0.lease(6)["new_ip6_address"] == guest.address
    (own,) = lab.api.list("port", device_owner="network:dhcp")
    assert guest.eth0.lease(6)["new_dhcp6_name_servers"] == own["fixed_ips"][0]["ip_address"]


def test_damage_is_mended_and_a_failure_is_told_in_dnsmasqs_words(lab):
    """Each kind of damage has a network of its own, so that they share the wait for an audit."""
    host = lab.hosts[0]
    guests = [lab.guest(lab.network("10.0.0.0/24"), host) for _ in range(6)]
    forgetful, misnamed, nameless, homeless, deaf, blocked = guests
    wait_for(lambda: all(port_of(lab, g)["dhcp_state"] == "leased" for g in guests), "the leases")
    stranger = Part(host, "stranger", ["sleep", "600"])

    def inside(guest, *command):
        return ["ip", "netns", "exec", f"quantum-dhcp-{segment_of(guest)}", *command]

    def serves(guest):
        answers = ask(guest, guest.mac, REQUEST, holding=guest.address, seconds=0.2)
        assert {answer.kind for answer in answers} <= {ACK}
        return len(answers) == 1

    with ExitStack() as undo:
        stranger.start()
        undo.callback(stranger.stop)
        host.agent.signal(SIGSTOP)
        for guest in (forgetful, misnamed, blocked):
            kill_dnsmasq(guest)
        (folder_of(forgetful) / "leases").unlink()
        (folder_of(misnamed) / "dnsmasq.pid").write_text(stranger.proc.name)
        (folder_of(nameless) / "dnsmasq.pid").write_text("")
        host.run("ip", "netns", "del", f"quantum-dhcp-{segment_of(homeless)}")
        host.run(*inside(deaf, "ip", "link", "del", "dhcp"))
        listen = ["busybox", "nc", "-ll", "-p", "53", "-e", "true"]
        squatter = Part(host, "squatter", inside(blocked, *listen))
        squatter.start()
        undo.callback(squatter.stop)
        wait_for(lambda: ":53 " in host.run(*inside(blocked, "ss", "-ltn")).stdout)
        host.agent.signal(SIGCONT)

        reason = lab.wait_for_port(blocked.port_id, "DOWN")["status_reason"]
        assert "port 53: Address already in use" in reason
        assert "Address already in use" in str(lab.api.list("agent", host=host.name))
        for guest in guests[:-1]:
            wait_for(lambda guest=guest: serves(guest), f"{guest} to be served")
            assert len(dnsmasqs(host)[segment_of(guest)]) == 1
            assert lab.wait_for_port(guest.port_id, "ACTIVE")["dhcp_state"] == "leased"
        assert stranger.running
        host.run(*inside(blocked, "ip", "link", "del", "dhcp"))  # Damage to what has failed.
    lab.wait_for_port(blocked.port_id, "ACTIVE")
    assert serves(blocked)
    assert "already in use" not in str(lab.api.list("agent", host=host.name))


def test_a_moved_guest_renews_on_its_new_host_and_leaves_nothing(lab):
    host1, host2 = lab.hosts
    guest = lab.guest(lab.network("10.0.0.0/24", "fd10::/64", subnet=STATEFUL), host1)
    bindings = f"/ports/{guest.port_id}/bindings"
    lab.api.request("POST", bindings, {"binding": {"host": host2.name}}, reply=dict)
    lab.api.wait_for(guest.port_id, "ready", host=host2.name)
    assert dnsmasqs(host2)
    assert len(ask(guest, guest.mac, linger=0.1)) == 1, "a host that only expects it is silent"
    lab.api.request("DELETE", f"{bindings}/{host2}", reply=type(None))

    guest.move(host2)
    wait_for(lambda: not dnsmasqs(host1), "the old host to stop serving")
    with Capture(guest, "eth0") as frames:
        assert guest.eth0.renew()
    assert {(reply.kind, reply.address) for reply in replies(frames)} == {(ACK, guest.address)}
    assert guest.eth0.renew(6)
    assert guest.eth0.lease(6)["new_ip6_address"] == guest.addresses[1]

    host2.agent.stop()
    guest.remove()
    assert traces(host2)
    host2.agent.start()
    wait_for(lambda: not traces(host2), "what an earlier run left to go")


def test_a_port_that_cannot_be_served_is_down_and_says_why(lab):
    host = lab.hosts[0]
    central = lab.network("10.0.0.0/24", subnet={"distributed": False})
    wide = lab.network("fd10::/48")
    far = lab.port(wide, fixed_ips=[{"ip_address": "fd10:0:0:1::5"}])
    one = {"allocation_pools": [{"start": "fd10::5", "end": "fd10::5"}]}
    advertised, quiet = (
        lab.port(lab.network("fd10::/64", subnet={**one, **modes}))
        for modes in (STATEFUL, {"ipv6_address_mode": "dhcpv6-stateful"})
    )
    assert lab.guest(quiet, host).eth0.lease(6)["new_ip6_address"] == "fd10::5"
    for on, words in [
        (central, "network_host = true"),
        (far, "wider than a /64"),
        (advertised, "Widen its allocation_pools"),
    ]:
        guest = lab.guest(on, host, static=True, wait=False)
        wait_for(lambda g=guest, words=words: words in port_of(lab, g)["status_reason"], words)
        assert port_of(lab, guest)["status"] == "DOWN"


def test_outside_names_go_to_the_operators_resolvers_and_a_reboot_needs_no_server(new_lab):
    dhcp = {"resolvers": "127.0.0.2, 127.0.0.3", "lease_seconds": 300}  # The first is dead.
    lab = new_lab(hosts=1, agent_config={"dhcp": dhcp})
    (host,) = lab.hosts
    own = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--log-queries"]
    own += ["--bind-interfaces", "--listen-address=127.0.0.3", "--address=/#/192.0.2.7"]
    resolver = Part(host, "resolver", ["dnsmasq", *own], ready="started")
    resolver.start()
    guest = lab.guest(lab.network("10.0.0.0/24"), host, "web")
    server = guest.eth0.lease()["dns"]

    assert ask(guest, guest.mac)[0].options[51] == (300).to_bytes(4)
    assert look_up(guest, server, "one.example.org") == "192.0.2.7"
    assert look_up(guest, server, "two.example.org", tcp=True) == "192.0.2.7"
    assert look_up(guest, server, "web.internal") == guest.address
    assert look_up(guest, server, "nobody.internal") == "NXDOMAIN"
    assert "internal" not in resolver.log.read_text()
    with guest.socket() as line, pytest.raises(ConnectionRefusedError):
        line.connect((server, 5300))

    lab.server.daemon.stop()
    host.reboot()
    resolver.start()
    guest.start(wait=False)
    guest.eth0.wait(30)
    assert look_up(guest, server, "three.example.org") == "192.0.2.7"
