"""A takeover's steps and refusals, on a machine that runs no agent and is reached through eth0."""

import json
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from quantum.lab.machines import Machine
from quantum.lab.probes import ping
from quantum_agents.takeover.steps import STEPS
from tests.support.waiting import wait_for

ROUTER = "198.18.0.254"
SET_UP = (
    "link set eth0 mtu 1400",
    "address add 198.18.0.151/24 dev eth0 label eth0:1",
    "address add 192.0.2.5 peer 192.0.2.6 dev eth0",
    "address add fd18::5/64 dev eth0 nodad",
    "link add other type veth peer name other2",
    "link set other up",
    "link set other2 up",
    "address add 10.99.0.1/24 dev other",
    f"route add default via {ROUTER} metric 50",
    f"route add default via {ROUTER} metric {2**32 - 1}",
    "route add 172.16.0.1 dev eth0",
    "route add 10.8.0.0/16 via 172.16.0.1 src 198.18.0.151 mtu 1300",
    "route add 10.7.0.0/16 via 172.17.0.1 dev eth0 onlink table 1000",
    f"route add 10.6.0.0/16 nexthop via {ROUTER} weight 2 nexthop via 10.99.0.2",
    "route add 10.5.0.0/16 via 10.99.0.2 src 192.0.2.5",
    "route add fd77::/64 via fd18::1 src fd18::5 table 7",
    "route add fd78::/64 nexthop via fd18::1 nexthop via fd18::2",
)


class Subject:
    def __init__(self, lab, machine):
        self.lab, self.machine, self.folder = lab, machine, machine.folder / "takeover"
        script = Path(__file__).with_name("takeover_driver.py").read_text()
        arguments = [machine.inside / "takeover", lab.server.address, "9696"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.driver = machine.popen(sys.executable, "-c", script, *arguments, **pipes)

    def settle(self, case="", *, afresh=True):
        if afresh:
            (self.folder / "br100.record").unlink(missing_ok=True)
        print(case, file=self.driver.stdin)
        return self.driver.stdout.readline().strip()

    def ip(self, words):
        return json.loads(self.machine.run("ip", "-j", *words.split()).stdout)

    def network(self, device="eth0"):
        """Its addresses and routes, as if `device` were eth0."""
        addresses = [
            (
                link["ifname"],
                each["local"],
                each["prefixlen"],
                each.get("label"),
                each.get("address"),
            )
            for link in self.ip("address")
            for each in link["addr_info"]
            if not link["ifname"].startswith("other") or each["family"] == "inet"
        ]
        routes = [
            route
            for family in ("-4", "-6")
            for route in self.ip(f"{family} route show table all")
            if route.get("table") != "local" and not route["dst"].startswith("fe80")
        ]
        return sorted(json.dumps(each).replace(device, "eth0") for each in (*addresses, *routes))

    @property
    def links(self):
        return {link["ifname"]: link for link in self.ip("link")}

    def is_back(self, before):
        wait_for(lambda: not list(self.folder.glob("*.json")), "the journal to go")
        assert ("br100" in self.links, self.links["eth0"].get("master")) == (False, None)
        assert self.network() == before
        assert ping(self.lab.server, self.machine.address)
        return True


@pytest.fixture
def subject(lab):
    machine = Machine(lab.server.folder.with_name("subject"), 150, [lab.management], "agent", "")
    machine.power_on()
    subject = Subject(lab, machine)
    yield subject
    machine.stop()
    subject.driver.communicate()
    shutil.rmtree(machine.folder)


def test_everything_moves_and_any_mishap_at_any_step_puts_it_back(subject, lab):
    subject.machine.ip(*SET_UP)
    before = subject.network()
    for done in range(1, len(STEPS) + 1):
        assert "failed: forced" in subject.settle(f"fail {done}")
        assert subject.is_back(before)
        assert subject.settle(f"kill {done}") == "killed"
        assert subject.is_back(before)
    last = len(STEPS)
    assert subject.settle(f"kill_as_systemd_does {last - 1}") == "killed"
    assert subject.is_back(before)
    assert "failed" in subject.settle(f"freeze {last - 2}")
    assert subject.is_back(before)
    assert subject.settle(f"kill_both {last - 1}") == "killed"
    assert "br100" in subject.links
    subject.settle("recover")
    assert subject.is_back(before)

    with lab.server.socket() as listener, subject.machine.socket() as line:
        listener.bind((lab.server.address, 0))
        listener.listen()
        line.connect(listener.getsockname())
        assert subject.settle() == ""
        line.sendall(b"still here")
        with listener.accept()[0] as far_end:
            assert far_end.recv(99) == b"still here"
    links = subject.links
    assert links["eth0"]["master"] == "br100"
    assert (links["br100"]["address"], links["br100"]["mtu"]) == (links["eth0"]["address"], 1400)
    assert subject.network("br100") == before
    assert subject.ip("address show eth0")[0]["addr_info"] == []
    assert ping(lab.server, "198.18.0.151")

    # As when the host's own scripts run after the agent, at boot.
    subject.machine.ip("address add 10.98.0.1/24 dev eth0")
    assert subject.settle(afresh=False) == ""
    assert set(before) < set(subject.network("br100"))
    assert subject.ip("address show eth0")[0]["addr_info"] == []

    assert subject.settle("none 0 other2", afresh=False) == ""
    assert (subject.links["other2"]["master"], subject.links["eth0"].get("master")) == (
        "br100",
        None,
    )
    assert set(before) < set(subject.network())


def test_losing_the_server_undoes_it_and_the_tries_end(subject, lab):
    before = subject.network()
    rule = "chain in { type filter hook input priority 0; iifname br100 drop; }"
    subject.machine.run("nft", "-f", "-", input=f"table ip cut {{ {rule}; }}")
    assert "could not be reached" in subject.settle("hurry")
    assert subject.is_back(before)
    for _ in range(2):
        assert subject.settle("kill 1", afresh=False) == "killed"
    assert "given up" in subject.settle("kill 1", afresh=False)
    assert subject.is_back(before)

    subject.machine.run("nft", "delete table ip cut")
    assert "keeps reconfiguring eth0" in subject.settle("meddled")
    assert "br100" not in subject.links
    subject.machine.ip(f"route add unreachable {lab.server.address}")
    assert "server must be in reach" in subject.settle()


def test_what_a_router_advertised_moves_and_goes_on_being_renewed(subject, lab):
    def advertise(prefix):
        header = struct.pack("!BBHBBHII", 134, 0, 0, 64, 0, 600, 0, 0)
        option = struct.pack("!BBBBIII", 3, 4, 64, 0xC0, 600, 600, 0)
        option += socket.inet_pton(socket.AF_INET6, prefix)
        index = lab.server.call(socket.if_nametoindex, "eth0")
        with lab.server.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as router:
            router.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS, 255)
            router.bind(("fe80::99", 0, 0, index))
            router.sendto(header + option, ("fe80::ff:fe00:96", 0, 0, index))
        return f"{prefix}ff:fe00:96" in str(subject.network())

    lab.server.ip("address add fe80::99/64 dev eth0 nodad")
    try:
        subject.machine.run("sh", "-c", "echo 2 > /proc/sys/net/ipv6/conf/eth0/accept_ra")
        wait_for(lambda: advertise("fd01::"), "the first prefix")
        assert subject.settle() == ""
        (route,) = subject.ip("-6 route show default")
        assert (route["dev"], route["gateway"]) == ("br100", "fe80::99")
        assert 0 < route["expires"] <= 600
        (address,) = filter(None, subject.ip("-6 address show br100 scope global")[0]["addr_info"])
        assert address["local"] == "fd01::ff:fe00:96"
        assert address["valid_life_time"] <= 600
        assert subject.machine.run("cat", "/proc/sys/net/ipv6/conf/br100/accept_ra").stdout == "2\n"
        wait_for(lambda: advertise("fd02::"), "the second prefix")
    finally:
        lab.server.ip("address del fe80::99/64 dev eth0")


def test_it_refuses_what_it_could_not_keep_and_uses_an_operators_bridge(subject):
    machine, index = subject.machine, subject.links["eth0"]["ifindex"]
    lease, route = "10.3.0.5/24 dev eth0", "10.4.0.0/16 dev eth0 proto dhcp"
    manager, networkd = f"/run/NetworkManager/devices/{index}", f"/run/systemd/netif/links/{index}"
    machine.run("mkdir", "-p", Path(manager).parent, Path(networkd).parent)
    cases = {
        "10.3.0.5/24 is leased": (
            f"ip address add {lease} valid_lft 99 preferred_lft 99",
            f"ip address del {lease}",
        ),
        "10.4.0.0/16 is leased": (f"ip route add {route}", f"ip route del {route}"),
        "`ip rule`": ("ip rule add oif eth0 table 5", "ip rule del oif eth0"),
        "NetworkManager": (f"echo managed=true > {manager}", f"rm {manager}"),
        "systemd-networkd": (f"echo NETWORK_FILE=/a.network > {networkd}", f"rm {networkd}"),
        "in the way": ("ip link add br100 type bridge", "ip link del br100"),
        "port of another": (
            "ip link add x type bridge; ip link set eth0 master x",
            "ip link del x",
        ),
    }
    for reason, (cause, mend) in cases.items():
        machine.run("sh", "-ec", cause)
        before = subject.network()
        assert reason in subject.settle()
        assert subject.network() == before
        machine.run("sh", "-ec", mend)
    assert "no such interface" in subject.settle("none 0 eth9")
    client = machine.popen("busybox", "udhcpc", "-f", "-i", "eth0", "-s", "/bin/true")
    assert "udhcpc manages it" in subject.settle()
    client.kill()

    machine.ip("link add br100 type bridge", "link set eth0 master br100")
    before = subject.network()
    assert (subject.settle(), subject.network()) == ("", before)
