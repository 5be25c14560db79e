"""Turns the packets that `verdicts` judges into real frames, and sends them in batches."""

import os
import struct
from ipaddress import ip_address

from quantum.lab.processes import wait_until
from quantum.model.filters import ICMP, ICMPV6, SCTP, TCP, UDP
from quantum.model.verdicts import Packet
from tests.agent.devices import BROADCAST, frame

_ETHERTYPES = {4: 0x0800, 6: 0x86DD}
ERRORS = {4: (3, 1), 6: (1, 3)}
"""The ICMP type and code of an unreachable host."""


def encode(packet, mark, to=BROADCAST, tags=()):
    """`mark` is somewhere in the frame. ICMP takes `source_port` as its id."""
    if packet.kind == "other":
        ethertype, body = 0x88B5, mark
    elif packet.kind == "arp":
        sender = _mac(packet.named_mac or packet.source_mac) + ip_address(packet.source).packed
        target = bytes(6) + ip_address(packet.destination).packed
        ethertype, body = 0x0806, bytes.fromhex("0001 0800 06 04 0001") + sender + target + mark
    else:
        ethertype, body = _ETHERTYPES[packet.ip_version], datagram(packet, mark)
    return frame(body, to=to, source=packet.source_mac, ethertype=ethertype, tags=tags)


def datagram(packet, mark):
    body = _transport(packet, mark)
    return _header(packet, packet.protocol, len(body)) + body


def fragments(packet, mark, to, size):
    """The datagram in two frames, with `size` bytes of it in the first."""
    body, id = _transport(packet, mark), int.from_bytes(os.urandom(2))
    for offset, part, more in ((0, body[:size], 1), (size, body[size:], 0)):
        if packet.ip_version == 6:
            piece = struct.pack("!BxHI", packet.protocol, offset | more, id)
            header = _header(packet, 44, len(part) + 8) + piece
        else:
            place = id << 16 | more << 13 | offset // 8
            header = _header(packet, packet.protocol, len(part), place)
        ethertype = _ETHERTYPES[packet.ip_version]
        yield frame(header + part, to=to, source=packet.source_mac, ethertype=ethertype)


def extended(packet, mark, to, headers):
    """An IPv6 packet in one frame, behind empty extension headers of these kinds."""
    body, following = _transport(packet, mark), packet.protocol
    for kind in reversed(headers):
        rest = {44: bytes(3) + os.urandom(4), 51: b"\x02" + bytes(14)}.get(kind, bytes(7))
        body, following = bytes([following]) + rest + body, kind
    whole = _header(packet, following, len(body)) + body
    return frame(whole, to=to, source=packet.source_mac, ethertype=_ETHERTYPES[6])


def arrivals(sender, receiver, packets):
    """Whether each packet got from one end to the other. The ends have a `mac`."""
    marks = [os.urandom(8) for _ in packets]
    frames = [encode(*each, to=receiver.mac) for each in zip(packets, marks, strict=True)]
    heard = deliver(sender, receiver, frames)
    return [mark[:6] in heard for mark in marks]


def deliver(sender, receiver, frames):
    """All that the receiver hears. An ARP probe, which no filter stops, closes each few frames."""
    probe = Packet(kind="arp", source_mac=sender.mac, source="0.0.0.0", destination="192.0.2.99")
    heard = bytearray()
    for start in range(0, len(frames), 40):
        for each in frames[start : start + 40]:
            sender.send(each)
        last = os.urandom(8)

        def closed(last=last):
            sender.send(encode(probe, last, receiver.mac))
            heard.extend(receiver.heard())
            return last in heard

        assert wait_until(closed, 20), "not even ARP passes"
    return heard


def _header(packet, protocol, length, place=0):
    addresses = _addresses(packet)
    if packet.ip_version == 6:
        return struct.pack("!IHBB", 6 << 28, length, protocol, 255) + addresses
    start = struct.pack("!BBHIBB", 0x45, 0, 20 + length, place, 64, protocol)
    return start + _checksum(start + addresses) + addresses


def _transport(packet, mark):
    ports = struct.pack("!HH", packet.source_port or 0, packet.destination_port or 0)
    if packet.protocol == TCP:
        numbers = (5000, 1001, 0x5012) if packet.opener else (1000, 0, 0x5002)  # SYN-ACK, or SYN.
        return _summed(packet, ports + struct.pack("!IIHH4x", *numbers, 65535) + mark, 16)
    if packet.protocol == UDP:
        return _summed(packet, ports + struct.pack("!H2x", 8 + len(mark)) + mark, 6)
    if packet.protocol == SCTP:
        init = struct.pack("!8xBBHIIHHIHH", 1, 0, 24 + len(mark), 1, 65535, 1, 1, 1, 0x8FFF, 12)
        return ports + bytes(4) + _crc32c(ports + init + mark) + (init + mark)[8:]
    if packet.protocol in (ICMP, ICMPV6):
        start = bytes([packet.icmp_type, packet.icmp_code or 0, 0, 0])
        return _summed(packet, start + _icmp_rest(packet, mark), 2)
    return bytes(8) + mark


def _icmp_rest(packet, mark):
    if packet.opener and (packet.icmp_type, packet.icmp_code) == ERRORS[packet.ip_version]:
        return bytes(4) + datagram(packet.opener[1], mark)
    if packet.protocol == ICMPV6 and packet.icmp_type in (133, 135, 136):
        target = ip_address(packet.target).packed if packet.target else b""
        option = bytes([2 if packet.icmp_type == 136 else 1, 1])
        named = option + _mac(packet.named_mac) if packet.named_mac else b""
        return bytes(4) + target + b"\x0e\x01" + mark[:6] + named  # The mark is a nonce.
    return struct.pack("!HH", packet.source_port or 0, 1) + mark


def _summed(packet, body, at):
    pseudo = _addresses(packet) + struct.pack("!HH", packet.protocol, len(body))
    checksum = _checksum(body if packet.protocol == ICMP else pseudo + body)
    return body[:at] + checksum + body[at + 2 :]


def _addresses(packet):
    return ip_address(packet.source).packed + ip_address(packet.destination).packed


def _mac(text):
    return bytes.fromhex(text.replace(":", ""))


def _checksum(data):
    return (0xFFFF - int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF).to_bytes(2)


def _crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return (crc ^ 0xFFFFFFFF).to_bytes(4, "little")
