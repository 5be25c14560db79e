"""No name or option changes what dnsmasq's files mean. A real dnsmasq reads them, and answers."""

import re
from ipaddress import IPv4Address
from signal import SIGHUP

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from quantum.lab.places import Part, Place
from quantum.lab.processes import wait_until
from quantum.model import FixedIp, Segment
from quantum.model.hoststate import DhcpService, Endpoint, HostNetwork, HostSubnet
from quantum.model.resources import DhcpOption, HostRoute
from quantum_agents.dhcp import DhcpSettings
from quantum_agents.dhcp.scope import Scope
from tests.support.dhcp import ask, labels, look_up, routes

HOST_ROUTES = tuple(
    HostRoute(destination=f"172.16.0.{n}/32", nexthop="10.0.0.9") for n in range(20)
)
SERVICE = DhcpService(
    mac_address="fa:16:3e:00:00:fe",
    fixed_ips=(
        FixedIp(subnet_id="four", ip_address="10.0.0.254"),
        FixedIp(subnet_id="six", ip_address="fd10::fe"),
    ),
)
NETWORK = HostNetwork(
    id="segment",
    network_id="network",
    segment=Segment(
        id="segment", network_type="vlan", physical_network="physnet1", segmentation_id=100
    ),
    mtu=1400,
    admin_state_up=True,
    dns_domain="internal",
    metadata_address="198.19.255.254",
    subnets=(
        HostSubnet(
            id="four",
            ip_version=4,
            cidr="10.0.0.0/24",
            gateway_ip="10.0.0.1",
            host_routes=HOST_ROUTES,
        ),
        HostSubnet(id="six", ip_version=6, cidr="fd10::/64"),
        *(
            HostSubnet(id=f"{n}", ip_version=4, cidr=f"10.1.{n}.0/25", enable_dhcp=False)
            for n in range(10)
        ),
    ),
)
SCOPE = Scope(NETWORK, SERVICE, DhcpSettings())

SYNTAX = [
    *' ,"\\#:=.-/[]*%\n\r\t\0\x1b',
    *["tag:", "set:", "tag:!s0,", "option:", "option6:", "encap:", "vendor:", "id:", "ignore"],
    *["\\n", "\\e", "10.0.0.66", "0.0.0.0", "fd10::66", "3", "12", "ab:cd", "1h", "5s", "x", "é"],
]
texts = st.lists(st.sampled_from(SYNTAX), max_size=6).map("".join) | st.text(max_size=6)


def port(number, *options, **fields):
    return Endpoint(
        id=f"port{number}",
        network_id="network",
        mac_address=f"fa:16:3e:00:00:{number:02x}",
        admin_state_up=True,
        fixed_ips=(
            FixedIp(subnet_id="four", ip_address=f"10.0.0.{number}"),
            FixedIp(subnet_id="six", ip_address=f"fd10::{number}"),
        ),
        extra_dhcp_opts=tuple(
            DhcpOption(**dict(zip(DhcpOption.__struct_fields__, each, strict=False)))
            for each in options
        ),
        **fields,
    )


BYSTANDER = port(6, dns_name="bystander")


class Dnsmasq:
    def __init__(self, place):
        self.place = place
        place.ip(
            "link add dhcp index 50 up type veth peer name eth0",
            "link set eth0 up",
            *(f"address add {address} dev dhcp" for address in SCOPE.addresses),
        )
        (place.folder / "conf").write_text(SCOPE.config(place.inside))
        self._write([])
        own = ["--no-daemon", "--log-facility=/dev/null", "--pid-file=", "--conf-file=conf"]
        self.part = Part(place, "dnsmasq", ["dnsmasq", *own], ready="/options")
        self.part.start()

    def serve(self, *ports):
        """Every complaint that it makes about the files."""
        earlier = len(self.part.log.read_text())
        self._write(ports)
        self.part.signal(SIGHUP)
        wait_until(
            lambda: "/options\n" in self.part.log.read_text()[earlier:] or not self.part.running
        )
        assert self.part.running, "it crashed as it read them"
        lines = self.part.log.read_text()[earlier:].splitlines()
        return [line for line in lines if not re.match(r"\S+ (read |DHCP[A-Z]+\()", line)]

    def offer(self, port):
        (reply,) = ask(self.place, port.mac_address)
        return reply._replace(id=b"")

    def _write(self, ports):
        entries = list(map(SCOPE.entry, ports))
        for name, text in {
            "hosts": "".join(entry.host for entry in entries),
            "options": SCOPE.options() + "".join(entry.options for entry in entries),
            "names": "".join(map(SCOPE.names, ports)),
        }.items():
            (self.place.folder / name).write_text(text)


@pytest.fixture(scope="module")
def dnsmasq(tmp_path_factory):
    place = Place(tmp_path_factory.mktemp("dhcp") / "place", None)
    place.open()
    try:
        yield Dnsmasq(place)
    finally:
        place.close()


@pytest.fixture(scope="module")
def usual(dnsmasq):
    """The offers to a port that sets nothing, and to the bystander."""
    assert dnsmasq.serve(port(5), BYSTANDER) == []
    return dnsmasq.offer(port(5)), dnsmasq.offer(BYSTANDER)


def differences(offer, usual):
    codes = {code for code, _ in offer.options.items() ^ usual.options.items()}
    return {code: offer.options.get(code) for code in codes}


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.sampled_from(["17", "67", "100", "209"]), texts)
@example("67", 'a" #b\\')
@example("67", "boot\\x64\\new.efi")
@example("209", 'x",tag:s0,3,"')
@example("17", "\\" * 255)
@example("17", "x\ntag:s0,3,10.0.0.66")
def test_text_arrives_as_it_was_written_or_is_refused(dnsmasq, usual, code, text):
    odd = port(5, (code, text))
    assert dnsmasq.serve(odd, BYSTANDER) == []
    assert dnsmasq.offer(BYSTANDER) == usual[1]
    if text.strip() and all(" " <= character <= "~" for character in text):
        offer = dnsmasq.offer(odd)
        ((changed, value),) = differences(offer, usual[0]).items()
        assert (offer.address, changed) == ("10.0.0.5", int(code))
        if code != "209" or not set(text) <= set("0123456789abcdef:., -"):
            assert value.removesuffix(b"\0") == text.encode()
    else:
        assert SCOPE.entry(odd)[:2] == ("", "")


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    texts | st.just("web"),
    texts | st.integers(0, 256).map(str),
    texts,
    st.sampled_from([4, 6]),
)
@example("bystander.internal", "router", "", 4)
@example("", "domain-search", "12,ab.cd,10.0.0.66", 4)
@example("", "domain-search", "12,ab.cd,10.0.0.66", 6)
@example("", "bootfile-url", 'tftp://[fd10::66]/a,"b', 6)
@example("", "ntp-server", "[fd10::66],fd10::67", 6)
@example("ignore", "tag:!s0,67", "x", 4)
@example("1h", "43", "ab:cd", 4)
def test_no_port_changes_anothers_answers(dnsmasq, usual, name, option, value, version):
    for odd in (port(5, dns_name=name), port(5, (option, value, version))):
        entry = SCOPE.entry(odd)
        assert entry.host.count("\n") == (not entry.fault)
        if entry.fault and not SCOPE.names(odd):
            assert entry.options == ""
            continue
        assert dnsmasq.serve(odd, BYSTANDER) == []
        assert dnsmasq.offer(BYSTANDER) == usual[1]
        assert dnsmasq.offer(odd).address == "10.0.0.5"
        assert look_up(dnsmasq.place, "10.0.0.254", "bystander.internal") == "10.0.0.6"


def test_each_type_of_value_has_its_form_on_the_wire(dnsmasq, usual):
    two = IPv4Address("10.0.0.7").packed + IPv4Address("10.0.0.8").packed
    options = {
        ("time-offset", "-3600"): (2, (-3600).to_bytes(4, signed=True)),
        ("dns-server", "10.0.0.7, 10.0.0.8"): (6, two),
        ("hostname", "Other"): (12, b"other"),
        ("boot-file-size", "1"): (13, b"\0\1"),
        ("domain-name", "example.org"): (15, b"example.org"),
        ("ip-forward-enable", "1"): (19, b"\1"),
        ("default-ttl", "200"): (23, bytes([200])),
        ("mtu", "100"): (26, bytes([0, 100])),
        ("43", "01:04:ff"): (43, b"\x01\x04\xff"),
        ("netbios-nodetype", "8"): (46, b"\x08"),
        ("tftp-server", "10.0.0.7"): (66, b"10.0.0.7\0"),
        ("domain-search", "12.ab,cd"): (119, labels("12.ab") + labels("cd")),
        ("classless-static-route", "10.9.0.0/16,10.0.0.7"): (121, bytes([16, 10, 9]) + two[:4]),
        ("tftp-server-address", "10.0.0.7,10.0.0.8"): (150, two),
        ("224", "10.0.0.7,10.0.0.8"): (224, two),
        ("225", "300"): (225, (300).to_bytes(2)),
        ("249", "0.0.0.0/0,10.0.0.7"): (249, b"\0" + two[:4]),
        ("router", ""): (3, None),
    }
    guest = port(5, *options, ("server-ip-address", "10.0.0.7"), dns_name="web")
    assert dnsmasq.serve(guest) == []
    offer = dnsmasq.offer(guest)
    assert differences(offer, usual[0]) == dict(options.values())
    assert offer.next_server == "10.0.0.7"


def test_the_most_routes_fit_and_the_default_follows_a_ports_router(dnsmasq):
    guest = port(5, ("router", "10.0.0.7"), preferred_gateway=True)
    assert dnsmasq.serve(guest) == []
    given = routes(dnsmasq.offer(guest).options[121])
    assert {to: via for to, via in given.items() if via != "0.0.0.0"} == {
        **{route.destination: route.nexthop for route in HOST_ROUTES},
        **dict.fromkeys(["0.0.0.0/0", "0.0.0.0/1", "128.0.0.0/1"], "10.0.0.7"),
        "198.19.255.254/32": "10.0.0.254",
    }
    assert given["10.1.0.0/25"] == "0.0.0.0"


def test_each_address_of_a_subnet_has_a_name(dnsmasq):
    answers = {"host-10-0-0-5": "10.0.0.5", "host-fd10--5": "NODATA", "host-10-9-0-5": "NXDOMAIN"}
    for name, answer in answers.items():
        assert look_up(dnsmasq.place, "10.0.0.254", f"{name}.internal") == answer


def test_a_name_stays_inside_its_networks_domain(dnsmasq):
    assert dnsmasq.serve(port(5, dns_name="www.example.org")) == []
    assert look_up(dnsmasq.place, "10.0.0.254", "www.example.org.internal") == "10.0.0.5"
    assert look_up(dnsmasq.place, "10.0.0.254", "www.example.org") == "REFUSED"
