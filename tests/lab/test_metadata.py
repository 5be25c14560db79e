"""Guests ask the lab's metadata address, with real packets."""

import http.client
import json
from contextlib import ExitStack, suppress
from signal import SIGKILL

from quantum.lab.machines import METADATA_ADDRESS
from quantum_agents.metadata import proxy
from tests.support.guest_tools import GuestTools
from tests.support.nova import SECRET, Nova
from tests.support.servers import quantum
from tests.support.waiting import wait_for

META = "/openstack/latest/meta_data.json"
KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIBlueBlueBlueBlueBlueBlueBlueBlueBlueBlueBlu me@home"


def connect(guest, source="", seconds=10):
    with ExitStack() as undo:
        line = undo.enter_context(guest.socket())
        line.settimeout(seconds)
        line.bind((source, 0))
        line.connect((METADATA_ADDRESS, 80))
        undo.pop_all()
    return line


def answer_on(line, request=b""):
    with line, http.client.HTTPResponse(line) as response:
        line.sendall(request)
        response.begin()
        return response.status, response.read()


def get(path=META, headers=""):
    return f"GET {path} HTTP/1.1\r\nHost: {METADATA_ADDRESS}\r\n{headers}\r\n".encode()


def attempt(guest, request=None, source="", seconds=10):
    """The status and the body, or Nones if no answer comes."""
    with suppress(OSError):
        return answer_on(connect(guest, source, seconds), request or get())
    return None, None


def identity(guest, headers=""):
    """It tries again, as guests do."""

    def body():
        status, body = attempt(guest, get(headers=headers), seconds=2)
        return status == 200 and body

    return json.loads(wait_for(body, f"metadata in {guest}"))["uuid"]


def site_on(host):
    (name,) = host.run("sh", "-c", "cd /run/netns; echo quantum-dhcp-*").stdout.split()
    return name


def test_with_no_router_each_guest_learns_who_it_is_and_poses_as_no_other(each_lab):
    lab, host = each_lab, each_lab.hosts[0]
    bare = {"gateway_ip": None}
    red, blue = (make("10.0.0.0/24", subnet=bare) for make in (lab.trunk_network, lab.network))
    web = lab.guest(red, host, "web")
    db = lab.guest(lab.port(red, device_id="db", port_security_enabled=False), host, "db")
    distant = lab.trunk_guest(red, "distant")
    twin = lab.guest(blue, lab.hosts[1], "twin")
    assert twin.address == web.address
    for guest in (web, db, distant, twin):
        assert identity(guest) == guest.name

    # A neighbour claims an address while its owner's request is open. The owner gets the answer.
    fixed = ("ip", "-n", site_on(host), "neigh", "show", web.address, "nud", "permanent")
    line = connect(web)
    wait_for(lambda: web.mac in host.run(*fixed).stdout, "the request to be taken")
    db.ip(f"address add {web.address}/32 dev eth0", "neigh flush dev eth0")
    assert attempt(db, source=web.address, seconds=0.5) == (None, None)
    assert json.loads(answer_on(line, get())[1])["uuid"] == "web"
    wait_for(lambda: not host.run(*fixed).stdout, "the neighbour entry to be let go")
    db.ip("neigh flush dev eth0")
    assert attempt(db, source=web.address)[0] == 403

    # Nor does the MAC help, at the guest's own host or at the network host.
    for victim in (web, distant):
        db.ip(
            f"address replace {victim.address}/32 dev eth0",
            f"link set eth0 address {victim.mac}",
            "neigh flush dev eth0",
        )
        assert attempt(db, source=victim.address, seconds=0.5) == (None, None)


def test_a_guest_with_no_dhcp_asks_through_its_router(each_lab):
    lab = each_lab
    guests = []
    for number, distributed in enumerate([True, False]):
        network = lab.network("10.0.0.0/24", subnet={"enable_dhcp": False})
        router = lab.api.create("router", distributed=distributed)
        path = f"/routers/{router['id']}/add_router_interface"
        lab.api.request("PUT", path, {"subnet_id": network["subnets"][0]}, reply=dict)
        guests.append(lab.guest(network, lab.hosts[0], f"routed{number}"))
    assert [identity(guest) for guest in guests] == ["routed0", "routed1"]


def test_a_greedy_guest_starves_nobody(lab):
    network = lab.network("10.0.0.0/24")
    greedy, other = (lab.guest(network, lab.hosts[0], name) for name in ("greedy", "other"))
    # An answered connection counts for a moment longer, so the greedy guest makes none yet.
    assert identity(other) == "other"
    assert attempt(other, get(headers=f"X-Long: {'x' * 20000}\r\n"))[0] == 413
    assert attempt(other, b"\x16\x03\x01 hello\r\n\r\n")[0] == 400
    assert attempt(other, get().replace(b"GET", b"DELETE"))[0] == 405

    with ExitStack() as lines:
        idle = [lines.enter_context(connect(greedy)) for _ in range(proxy.MAX_CONNECTIONS)]
        assert attempt(greedy) == (None, None)
        assert identity(other) == "other"
        idle[0].settimeout(60)
        assert answer_on(idle[0])[0] == 408

    assert identity(greedy) == "greedy"
    assert any(attempt(greedy, b"?\r\n\r\n")[0] == 429 for _ in range(20 * proxy.BURST))
    assert attempt(other)[0] == 200


def test_the_service_comes_back_by_itself(lab):
    network = lab.network("10.0.0.0/24")
    one, two = lab.hosts
    guests = [lab.guest(network, host, f"on-{host}") for host in (one, two)]
    assert [identity(guest) for guest in guests] == ["on-host1", "on-host2"]
    two.run("ip", "netns", "del", site_on(two))

    # As an agent leaves things if it is killed in the middle of an answer.
    one.agent.stop(SIGKILL)
    site, address = site_on(one), guests[0].address
    inside = ("ip", "-n", site)
    (entry,) = json.loads(one.run(*inside, "-j", "neigh", "show", address).stdout)
    one.run(
        *inside, "neigh", "replace", address, "dev", entry["dev"], "lladdr", "02:00:00:00:00:09"
    )
    one.run("touch", f"/run/quantum-metadata/{site}@{address}")
    one.agent.start()
    assert identity(guests[0]) == "on-host1"

    one.run(*inside, "address", "del", f"{METADATA_ADDRESS}/32", "dev", "lo")
    assert identity(guests[0]) == "on-host1"
    wait_for(lambda: "*" not in site_on(two), "the namespace to be made again")
    assert identity(guests[1]) == "on-host2"


def test_hosts_give_up_the_address_when_the_service_is_turned_off(lab):
    host, server = lab.hosts[0], lab.server
    guest = lab.guest(lab.network("10.0.0.0/24"), host, "web")
    assert identity(guest) == "web"
    plain = server.config.read_text()
    try:
        server.config.write_text(plain.replace(METADATA_ADDRESS, "off"))
        server.daemon.restart()
        held = ("ip", "-n", site_on(host), "address")
        wait_for(lambda: METADATA_ADDRESS not in host.run(*held).stdout, "the address to go")
    finally:
        server.config.write_text(plain)
        server.daemon.restart()
    assert identity(guest) == "web"


def test_nova_hears_who_is_asking_whatever_the_guest_says(each_lab):
    lab, server = each_lab, each_lab.server
    network = lab.network("10.0.0.0/24")
    guest = lab.guest(network, lab.hosts[0], "web")
    plain = server.config.read_text()
    with server.call(Nova) as nova:
        try:
            server.daemon.stop()
            wait_for(lambda: attempt(guest)[0] == 503, "word that the server is away")
            more = f"[metadata]\nurl = {nova.url}\nshared_secret = {SECRET}"
            server.config.write_text(plain.replace("[metadata]", more))
            server.daemon.start()
            names = ("Instance-ID", "Instance-ID-Signature", "Tenant-ID", "Forwarded-For")
            claims = "".join(f"X-{name}: forged\r\n" for name in (*names, "Metadata-Provider"))
            assert identity(guest, claims) == "web"
        finally:
            server.config.write_text(plain)
            server.daemon.restart()
    assert "forged" not in str(nova.seen)
    assert nova.seen[-1]["headers"]["X-Forwarded-For"] == guest.address
    for file in lab.hosts[0].folder.rglob("*"):
        assert not file.is_file() or b"s3cret" not in file.read_bytes()


def test_cloud_init_reads_its_key_and_network_data(each_lab, tmp_path):
    lab = each_lab
    guest = lab.guest(lab.network("10.0.0.0/24"), lab.hosts[0], "web")
    storage = lab.network("10.1.0.0/24", subnet={"enable_dhcp": False}, mtu=1400)
    (tmp_path / "key.pub").write_text(f"# Mine\r\n{KEY}\r\n")
    (tmp_path / "data").write_text("#cloud-config\npackages: [tea]\n")
    plugged = quantum(
        *("plug", "web", "--host", "host1", "--network", storage["id"], "--json"),
        *("--ssh-key", tmp_path / "key.pub", "--user-data", tmp_path / "data"),
        QUANTUM_URL=lab.url,
        QUANTUM_TOKEN=lab.token,
    )
    vif = json.loads(plugged.stdout)["vif"]

    found = GuestTools(tmp_path, guest).cloud_init("crawl", METADATA_ADDRESS)
    assert (found["id"], found["hostname"], found["keys"]) == ("web", "web.internal", [KEY])
    assert found["user_data"] == "#cloud-config\npackages: [tea]\n"
    assert found["ec2"]["local-ipv4"] == guest.address
    first, second = found["network"]
    assert (first["name"], first["subnets"][0]["type"]) == ("eth0", "dhcp4")
    assert (second["mac_address"], second["mtu"]) == (vif["mac_address"], 1400)
    assert second["subnets"][0]["address"] == vif["fixed_ips"][0]["ip_address"]
