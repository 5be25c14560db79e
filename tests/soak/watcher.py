"""Has every guest send marked packets all the time, and notes any that another project hears."""

import re
import socket
import threading
from contextlib import ExitStack, suppress
from typing import NamedTuple

from quantum.lab.guests import Guest
from quantum.lab.outside import Outside
from quantum.model.filters import ICMP, UDP
from quantum.model.verdicts import Packet
from tests.soak.world import SERVICES
from tests.support.packets import datagram, encode

_ETH_P_ALL, _SO_RCVBUFFORCE = 3, 33
_MARK = re.compile(rb"<soak (\S+) (\S+)>")


class _Post(NamedTuple):
    guest: Guest
    project: str
    wire: socket.socket
    routed: socket.socket
    sockets: ExitStack


class Watcher:
    """The kernel queues what a guest hears between turns, so no moment goes unwatched."""

    def __init__(self):
        self.crossings = set()
        self.heard = 0
        """Marked packets that went from one guest to another of its project."""
        self._posts = {}
        self._turns = 0
        self._mutex = threading.Lock()

    def add(self, guest, project):
        sockets = ExitStack()
        wire = sockets.enter_context(guest.socket(socket.AF_PACKET, socket.SOCK_RAW))
        wire.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 16 << 20)
        wire.bind(("eth0", _ETH_P_ALL))
        routed = guest.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
        for each in (wire, sockets.enter_context(routed)):
            each.setblocking(False)
        with self._mutex:
            self._posts[guest] = _Post(guest, project, wire, routed, sockets)

    def remove(self, guest):
        with self._mutex, (post := self._posts.pop(guest)).sockets:
            self._listen(post)

    def close(self):
        for guest in list(self._posts):
            self.remove(guest)

    def turn(self):
        """Returns every crossing so far."""
        with self._mutex:
            self._turns += 1
            for post in self._posts.values():
                self._listen(post)
                self._speak(post)
            return sorted(self.crossings)

    def _listen(self, post):
        with suppress(OSError):  # Nothing is left, or its NIC has gone down.
            while True:
                frame = post.wire.recv(2048)
                if mark := _MARK.search(frame):
                    project, sender = (word.decode() for word in mark.groups())
                    if project != post.project:
                        self.crossings.add(f"{post.guest} heard a packet of {sender}'s")
                    elif sender != post.guest.name:
                        self.heard += 1

    def _speak(self, post):
        guest, mark = post.guest, f"<soak {post.project} {post.guest}>".encode()

        def packet(source=guest.address, **fields):
            return Packet(source_mac=guest.mac, source=source, source_port=7, **fields)

        # No filter stops this broadcast, so it shows any leak between segments.
        frames = [encode(packet("0.0.0.0", kind="arp", destination="192.0.2.99"), mark)]
        # Guests of two projects have one address and one id, so only NAT keeps the replies apart.
        routed = [packet(destination=Outside.beyond, protocol=ICMP, icmp_type=8)]
        if strangers := [each for each in self._posts.values() if each.project != post.project]:
            stranger = strangers[self._turns % len(strangers)].guest
            aimed = packet(destination=stranger.address, protocol=UDP, destination_port=SERVICES[0])
            frames.append(encode(aimed, mark, to=stranger.mac))
            routed.append(aimed)
        for frame in frames:
            with suppress(OSError):
                post.wire.send(frame)
        for each in routed:
            with suppress(OSError):  # It has no lease yet, or no gateway.
                post.routed.sendto(datagram(each, mark), (each.destination, 0))
