"""What an agent reads from guests, from the kernel and from other programs."""

import asyncio
import socket
import struct
from ipaddress import ip_address
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
from hypothesis import example
from hypothesis import strategies as st

from quantum.model.metadata import GuestAnswer
from quantum_agents import netlink, survey
from quantum_agents.dhcp import relay, solicits
from quantum_agents.dhcp.book import Book, Owner
from quantum_agents.inquiry import packets
from quantum_agents.metadata import proxy
from quantum_agents.switches import firewalls, nftables, programs
from quantum_agents.switches.linuxbridge import tracking
from quantum_agents.switches.ovs import monitor
from tests.support.fuzzing import fuzz, mutated, only

MAC = bytes.fromhex("fa163e000001")


def probes():
    for one, other, icmp in [("10.0.0.1", "10.0.0.2", 1), ("fd00::1", "fd00::2", 58)]:
        ends = ip_address(one), ip_address(other)
        for protocol in (icmp, packets.TCP, packets.UDP):
            yield packets.Ip(*ends, protocol, packets.opening(protocol, ends[0].version, 40000, 22))


def frames():
    for sent in probes():
        six, back = sent.source.version == 6, (sent.destination, sent.source)
        refusal = bytes([1 if six else 3]) + bytes(7) + packets.ip_frame(MAC, MAC, sent)[14:]
        yield packets.ip_frame(MAC, MAC, packets.Ip(*back, 58 if six else 1, refusal))
        yield packets.ip_frame(MAC, MAC, packets.Ip(*back, sent.protocol, sent.body))
        yield packets.who_has(sent.source, MAC)


@fuzz(mutated(*frames()), st.integers(0, 130))
def test_a_frame_that_a_probe_hears(frame, length):
    with only():
        for data in (frame, frame[:length]):
            packets.as_word(data)
            for sent in probes() if (heard := packets.as_ip(data)) else ():
                assert packets.reply_to(sent, heard) in ("", "open", "closed", "rejected")


@fuzz(mutated(b"\0\1\0\x0a\0\3\0\1" + MAC + b"\0\3\0\x0c" + bytes(12)))
def test_a_dhcpv6_solicit(options):
    with only():
        assert all(int(iaid) < 2**32 for iaid, _ in solicits._clients(options[:1500]))


@fuzz(mutated(b"\0\5hello"), examples=20)
def test_a_dns_question_over_tcp(raw):
    async def read():
        (reader := asyncio.StreamReader()).feed_data(raw)
        reader.feed_eof()
        return await relay._framed(reader)

    with only(EOFError):
        assert asyncio.run(read()) == raw[: 2 + int.from_bytes(raw[:2])]


@fuzz(
    mutated(b"GET /a?b HTTP/1.1\r\nA: b\r\n\r\n", b"POST / HTTP/1.0\r\nContent-Length: 1\r\n\r\na")
)
def test_a_guests_request_for_metadata(raw):
    async def read():
        served = proxy.Proxy(None, "host1", None, None)
        served._loop = asyncio.get_running_loop()
        return await served._read(ours)

    ours, theirs = socket.socketpair()
    with ours, theirs, only(ConnectionAbortedError):
        ours.setblocking(False)
        theirs.sendall(raw[:20_000])
        theirs.shutdown(socket.SHUT_WR)
        heard = asyncio.run(read())
        assert heard.status // 100 == 4 if isinstance(heard, GuestAnswer) else heard.complete


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("leases")


@fuzz(raw=mutated(b"4102444800 fa:16:3e:00:00:01 10.0.0.2 * *\nduid 00:01\n9 7 fd00::2 * 00:03\n"))
@example(raw=b"9" * 400 + b" fa:16:3e:00:00:01 10.0.0.2 * *\n")
def test_a_lease_file(folder, raw):
    (folder / "book.json").unlink(missing_ok=True)
    book = Book(folder, 3600)
    book.assign(dict.fromkeys(["10.0.0.2", "fd00::2"], Owner("port", MAC.hex(":"))))
    book.path.write_bytes(raw)
    with only():
        book.read()
        assert all(lease.port_id == "port" for lease in book.news())
        book.rebuilt(b"\0\1").encode()


def attribute(kind, value):
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def message(kind, body):
    return netlink.HEADER.pack(16 + len(body), kind, 2, 0, 0) + body


ATTRIBUTES = attribute(3, b"eth0\0") + attribute(18, attribute(1, b"veth\0"))


@fuzz(mutated(message(16, bytes(16) + ATTRIBUTES) * 2 + message(3, bytes(4))), examples=100)
@example(bytes(16))
def test_netlink_messages(data):
    line = Mock(**{"recv.side_effect": [data, *[message(3, bytes(4))] * 20]})
    with only(OSError):
        survey._ask(line, 18, survey._LINK)
    with only(OSError):
        assert sum(len(each) for _, _, each in netlink.messages(data)) <= len(data)


@fuzz(mutated(ATTRIBUTES))
@example(bytes(4))
def test_netlink_attributes(data):
    with only(OSError):
        assert all(value in data for value in netlink.attributes(data).values())


ECHO = b"\5\2\0\x0a\0\0\0\2ab"
FLOW_ADDED = b"\5\x13\0\x18\0\0\0\1" + bytes(8) + b"\0\x08\0\1" + bytes(4)


@fuzz(mutated(ECHO + FLOW_ADDED), st.integers(0, 34))
def test_openflow_messages_mean_the_same_however_they_are_split(data, split):
    def heard(*parts):
        bridge, line = monitor.Monitor(None), Mock()
        bridge._unexplained = 0
        for part in parts:
            bridge._take(line, part)
        return bridge._unexplained, bridge._heard, line.send.call_args_list

    with only():
        assert heard(data[:split], data[split:]) == heard(data)


TABLE = """\
table bridge quantum {
\tset open {
\t\ttype ifname
\t\telements = { "a",
\t\t\t     "b" }
\t}
\tchain in {
\t\tiifname @open accept
\t}
}
"""
CONNECTION = "tcp 6 9 ESTABLISHED src=10.0.0.2 dst=10.0.0.3 sport=1 dport=2 src=10.0.0.3 mark=0\n"
LEGACY = "-P FORWARD DROP\n-A FORWARD -i qb+ -j ACCEPT\n-A INPUT -p udp --dport 4789 -j ACCEPT\n"


@fuzz(mutated(TABLE))
@example("set a {" + " " * 500_000)
def test_nfts_listing(text):
    with only():
        assert "" in nftables._parts(text)
        nftables._members(text)


@fuzz(mutated(CONNECTION), examples=30)
def test_conntracks_listing(text):
    port = SimpleNamespace(sources=[SimpleNamespace(prefix="10.0.0.2/32")])
    with only(), patch.object(programs, "run", return_value=text):
        tracking.forget(1, port, [])


CHAINS = """{"nftables": [
{"chain": {"family": "ip", "table": "t", "name": "c", "hook": "forward", "policy": "drop"}},
{"chain": {"family": "ip", "table": "t", "name": "d", "hook": "input", "policy": "drop"}},
{"rule": {"expr": [{"match": {"op": "==", "left": {"meta": {"key": "iifname"}}, "right": "qb*"}},
{"counter": null}, {"accept": null}]}}]}"""


@fuzz(mutated(CHAINS), mutated(LEGACY), examples=100)
def test_other_programs_firewalls(chains, legacy):
    def run(program, *arguments, **options):
        return chains if program == "nft" else legacy

    with only(), patch.object(programs, "run", run), patch.object(firewalls, "_read") as read:
        read.return_value = ["filter"]
        (others := firewalls.Firewalls()).problems(["qb*"])
        others.audit(hooked=True), firewalls.forwarding()
        firewalls.entering(4789, "192.0.2.1")
