"""The probes. Each sends a few frames, at most so often, and for no longer than it is told."""

import hashlib
import struct
import time
from collections.abc import Iterator
from ipaddress import IPv4Address, ip_address, ip_network
from typing import NamedTuple

from quantum.model.filters import TCP, UDP
from quantum.model.questions import Knock
from quantum.model.verdicts import DHCP_CLIENT, DHCP_SERVER
from quantum_agents.inquiry import packets
from quantum_agents.inquiry.lines import Heard, Line
from quantum_agents.inquiry.packets import Address, Ip

_ROUND_SECONDS = 0.05
_AGAIN_SECONDS = 0.25  # For what a guest or a router must answer.
_MOST_ROUNDS = 40
_SWEPT_PREFIX = 24

_EXPERIMENT, _EXPERIMENT_OVER_IP = 0x88B5, 253  # Both are set aside for such use.
_DUMMY = IPv4Address("192.0.0.8")  # For a sender that has no address: RFC 7600.
_HELLO = struct.Struct("!H")  # The size of the largest packet that has come.
_SMALL, _IP_HEADER = 64, 20


class Crossed(NamedTuple):
    met: bool
    largest: int
    began: float
    ended: float


class Knocked(NamedTuple):
    delivered: bool
    reply: str
    sought: str


def mac_of(*words: str) -> bytes:
    """A locally administered MAC that anyone who knows the words can work out."""
    return b"\x02" + hashlib.blake2b(" ".join(words).encode(), digest_size=5).digest()


def neighbour(
    line: Line, address: Address, mac: bytes, seconds: float, own: Address | None = None
) -> bool:
    for pause in _rounds(seconds, _AGAIN_SECONDS):
        line.send(packets.who_has(address, mac, own=own))
        if any(word.own == address for word in _words(line.hear(pause))):
            return True
    return False


def addresses(tap: Line, address: Address, mac: bytes, seconds: float) -> dict[Address, bytes]:
    """Those that a guest owns up to, with its MAC for each.

    It is asked for the others near its own only if it must be. The questions go straight to its
    device, so no one else hears them.
    """
    heard: dict[Address, bytes] = {}
    for number, pause in enumerate(_rounds(seconds, _AGAIN_SECONDS)):
        tap.send(packets.who_has(address, mac))
        if number == 1 and address.version == 4:
            near = ip_network((address, _SWEPT_PREFIX), strict=False)
            tap.send(*(packets.who_has(other, mac) for other in near))
        for its_mac, own, _ in _words(tap.hear(pause)):
            if own == address:
                return {address: its_mac}
            if own.version == address.version and not (own.is_unspecified or own.is_link_local):
                heard[own] = its_mac
        if heard and number > 1:
            break
    return heard


def switched(
    leg: Line, tap: Line, guest: tuple[bytes, Address], mac: bytes, seconds: float
) -> bool:
    """Whether the switch passes frames from and to a guest, whatever its security groups are.

    The guest's answer for its address must reach the leg. That also teaches the switch where the
    guest is, so the leg's packet is not flooded. It is shaped like DHCP's answers, which every
    filter passes, but is empty, and for an address that no guest has.
    """
    guest_mac, address = guest
    body = packets.opening(UDP, 4, DHCP_SERVER[4], DHCP_CLIENT[4])
    frame = packets.ip_frame(guest_mac, mac, Ip(_DUMMY, _DUMMY, UDP, body), hops=1)
    came = False
    for pause in _rounds(seconds, _ROUND_SECONDS):
        if not came:
            tap.send(packets.who_has(address, mac))
            came = any(word[:2] == guest for word in _words(leg.hear(pause)))
        if came:
            leg.send(frame)
            if any(outgoing and data.startswith(frame) for data, outgoing in tap.hear(pause)):
                return True
    return False


def knock(
    leg: Line,
    tap: Line,
    probe: Knock,
    guest: tuple[bytes, Address],
    own: tuple[bytes, int],
    seconds: float,
) -> Knocked:
    """Send a first packet by the switch, and watch the guest's device. `own` is MAC and port."""
    (guest_mac, address), (mac, own_port) = guest, own
    body = packets.opening(probe.protocol, address.version, own_port, probe.port)
    sent = Ip(ip_address(probe.source), address, probe.protocol, body)
    delivered, reply, sought = False, "", ""
    for pause in _rounds(seconds, _AGAIN_SECONDS):
        leg.send(packets.ip_frame(guest_mac, mac, sent))
        for data, outgoing in tap.hear(pause):
            packet, word = packets.as_ip(data), packets.as_word(data)
            if outgoing:
                delivered |= bool(packet and packets.is_same(packet, sent))
            elif word:
                sought = str(word.sought or sought)
            elif packet and (reply := packets.reply_to(sent, packet)):
                break
        if reply:
            break
    if probe.protocol == TCP and reply != "closed":  # So that the guest does not answer again.
        reset = sent._replace(body=packets.segment(own_port, probe.port, packets.RST))
        leg.send(packets.ip_frame(guest_mac, mac, reset))
    return Knocked(delivered or bool(reply), reply, sought)


def cross(line: Line, mac: bytes, peer: bytes, mtu: int, seconds: float) -> Crossed:
    """Trade frames with another host that does the same, until both have had all that can pass.

    One frame of each round holds no IP, and so passes any firewall.
    """
    began = time.monotonic()
    met, largest, taken = False, 0, 0  # `taken` is the peer's `largest`, as it last said.
    for pause in _rounds(seconds, _ROUND_SECONDS):
        # Once the two have met, each round halves at least what is unknown of the limit.
        between = (taken + (1 << n) for n in range(16)) if taken else ()
        said = _HELLO.pack(largest)
        # Small ones first: a switch may drop the rest of a batch with one that is too big.
        sizes = [_SMALL, *(size for size in between if size < mtu), mtu]
        line.send(packets.frame(peer, mac, _EXPERIMENT, said.ljust(_SMALL, b"\0")))
        line.send(*(_hello(peer, mac, said, size) for size in sizes))
        if largest == taken == mtu:
            break
        for data, outgoing in line.hear(pause):
            if outgoing or data[:12] != mac + peer or len(data) < _SMALL:
                continue
            if packet := packets.as_ip(data):
                largest = max(largest, min(int.from_bytes(data[16:18]), mtu))
                taken = max(taken, _HELLO.unpack_from(packet.body.ljust(_HELLO.size))[0])
            met = True
    return Crossed(met, largest, began, time.monotonic())


def _hello(to: bytes, mac: bytes, said: bytes, size: int) -> bytes:
    packet = Ip(_DUMMY, _DUMMY, _EXPERIMENT_OVER_IP, said.ljust(size - _IP_HEADER, b"\0"))
    return packets.ip_frame(to, mac, packet, hops=1)


def _rounds(seconds: float, pause: float) -> Iterator[float]:
    """How long to listen in each. A long wait has longer rounds, and no more of them."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        yield min(max(pause, seconds / _MOST_ROUNDS), left)


def _words(heard: Iterator[Heard]) -> Iterator[packets.Word]:
    return filter(None, (packets.as_word(data) for data, outgoing in heard if not outgoing))
