"""DHCP and DNS as they are on the wire, read without the product's help."""

import os
import socket
import struct
from contextlib import suppress
from ipaddress import IPv4Address
from typing import NamedTuple

from quantum.lab.probes import Capture
from quantum.lab.processes import wait_until

DISCOVER, OFFER, REQUEST, ACK, NAK = 1, 2, 3, 5, 6
_COOKIE = bytes([99, 130, 83, 99])
_IP = 0x0800


class Reply(NamedTuple):
    source: str
    """The frame's MAC, which tells one host's server from another's."""
    id: bytes
    address: str
    next_server: str
    options: dict[int, bytes]
    checksum_is_valid: bool

    @property
    def kind(self):
        return self.options[53][0]


def replies(frames):
    """What DHCPv4 servers said."""
    return [
        reply(frame.source, frame.payload)
        for frame in frames
        if frame.ethertype == _IP and frame.payload[9] == 17 and frame.payload[20:22] == b"\0\x43"
    ]


def reply(source, packet):
    udp = packet[20 : int.from_bytes(packet[2:4])]
    body, summed = udp[8:], packet[12:20] + struct.pack("!HH", 17, len(udp)) + udp
    options, rest = {}, body[240:]
    while rest and rest[0] != 255:
        assert rest[0] not in options
        options[rest[0]], rest = rest[2 : 2 + rest[1]], rest[2 + rest[1] :]
    addresses = (str(IPv4Address(body[start : start + 4])) for start in (16, 20))
    valid = int.from_bytes(summed + bytes(len(summed) % 2)) % 0xFFFF == 0
    return Reply(source, body[4:8], *addresses, options, valid)


def message(mac, kind=DISCOVER, holding="0.0.0.0", options=b"", id=b"1234"):
    """A client's IP packet, which asks for every option."""
    held = IPv4Address(holding).packed
    header = struct.pack(
        "!BBBx4s4x4s12x16s192x", 1, 1, 6, id, held, bytes.fromhex(mac.replace(":", ""))
    )
    wishes = bytes([53, 1, kind, 57, 2, 5, 120, 55, 254, *range(1, 255)])
    body = header + _COOKIE + wishes + options + b"\xff"
    ip = struct.pack("!BxH4xBB2x4s4s", 0x45, 28 + len(body), 64, 17, held, b"\xff" * 4)
    ip = ip[:10] + (-int.from_bytes(ip) % 0xFFFF).to_bytes(2) + ip[12:]
    return ip + struct.pack("!HHH2x", 68, 67, 8 + len(body)) + body


def ask(place, mac, kind=DISCOVER, *, holding="0.0.0.0", options=b"", seconds=10, linger=0):
    """Broadcast one message from eth0. Every reply to it."""
    id = os.urandom(4)
    packet = message(mac, kind, holding, options, id)
    capture = Capture(place, "eth0")

    def answers():
        return [each for each in replies(capture.read()) if each.id == id]

    with capture, place.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as line:
        line.sendto(packet, ("eth0", _IP, 0, 0, b"\xff" * 6))
        wait_until(answers, seconds)
        wait_until(lambda: len(answers()) > 1, linger)
        return answers()


def inform6(place, nic, code):
    """Ask DHCPv6 for one option, as a client that its MAC identifies. Its value."""
    duid = b"\0\3\0\1" + bytes.fromhex(nic.mac.replace(":", ""))
    request = b"\x0b123" + struct.pack("!HH", 1, len(duid)) + duid + struct.pack("!HHH", 6, 2, code)
    capture = Capture(place, nic.name)  # The guest's own client would take the answer.

    def answers():
        return [f.payload[52:] for f in capture.read() if f.payload[48:52] == b"\x07123"]

    with capture, place.socket(socket.AF_INET6, socket.SOCK_DGRAM) as line:
        line.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, nic.name.encode())
        line.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        line.bind(("::", 546))
        line.sendto(request, ("ff02::1:2", 547))
        wait_until(answers, 10)
        rest = answers()[0]
    while rest:
        found, size = struct.unpack("!HH", rest[:4])
        if found == code:
            return rest[4 : 4 + size]
        rest = rest[4 + size :]
    return None


def routes(option):
    """Option 121, as next hops by destination."""
    found = {}
    while option:
        size = (option[0] + 7) // 8
        destination = IPv4Address(option[1 : 1 + size].ljust(4, b"\0"))
        found[f"{destination}/{option[0]}"] = str(IPv4Address(option[1 + size : 5 + size]))
        option = option[5 + size :]
    return found


def labels(name):
    return b"".join(bytes([len(label)]) + label.encode() for label in f"{name}.".split("."))


def look_up(place, server, name, *, tcp=False, seconds=10):
    """A name's IPv4 address, or else the answer's code. None if there is no answer."""
    question = struct.pack("!HHH6x", 7, 0x0100, 1) + labels(name) + struct.pack("!HH", 1, 1)
    kind = socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM
    family = socket.AF_INET6 if ":" in server else socket.AF_INET
    with place.socket(family, kind) as line, suppress(OSError):
        line.settimeout(seconds)
        line.connect((server, 53))
        line.send(len(question).to_bytes(2) * tcp + question)
        answer = line.recv(4096)[2 * tcp :]
        codes = {0: "NODATA", 2: "SERVFAIL", 3: "NXDOMAIN", 5: "REFUSED"}
        return str(IPv4Address(answer[-4:])) if answer[7] else codes[answer[3] & 15]
    return None


def dnsmasqs(host):
    """The ids, as the host knows them, of the processes that serve each segment."""
    found = {}
    for process in (host.holder.proc / "root/proc").glob("[0-9]*"):
        with suppress(OSError):
            for word in (process / "cmdline").read_text().split("\0"):
                if word.startswith("--pid-file=/run/quantum-dhcp/"):
                    found.setdefault(word.split("/")[3], []).append(int(process.name))
    return found


def traces(host):
    """What a host still has of DHCP."""
    listed = host.run("sh", "-c", "ls /run/netns /run/quantum-dhcp/*; ip -o link", check=False)
    words = ("quantum-dhcp-", "dnsmasq", ": ql")
    return [*dnsmasqs(host), *(word for word in words if word in listed.stdout)]
