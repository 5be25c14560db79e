"""Raw sockets for probes, and the legs by which they reach a segment."""

import ctypes
import os
import select
import socket
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from quantum.model.filters import ICMP, ICMPV6
from quantum.model.verdicts import DHCP_CLIENT
from quantum_agents import spaces
from quantum_agents.inquiry.packets import ARP, IPV4, IPV6
from quantum_agents.switches import programs

_ETH_P_ALL = 3
_SOL_PACKET, _PACKET_QDISC_BYPASS, _SO_ATTACH_FILTER = 263, 20, 26
_HALF, _BYTE, _EQUALS, _RETURN = 0x28, 0x30, 0x15, 0x06
_KEPT_BYTES = 128  # Of each frame. No more of a guest's traffic is ever read.
_FIRST_INDEX = 1 << 30  # A veth whose ends have one index gets its carrier late.


class Heard(NamedTuple):
    data: bytes
    outgoing: bool


class Line:
    """Sends and hears frames on one device of the namespace that it was made in."""

    def __init__(self, device: str, *, only: int | None = None) -> None:
        """With `only`, it hears just ARP, ICMP, DHCP and that port, however busy the wire."""
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        try:
            # So that Open vSwitch, if it listens in userspace, does not hear what is sent.
            self._socket.setsockopt(_SOL_PACKET, _PACKET_QDISC_BYPASS, 1)
            if only is not None:
                code = _filter(only)
                buffer = ctypes.create_string_buffer(code)
                program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
                self._socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
            self._socket.bind((device, _ETH_P_ALL))
        except OSError:
            self._socket.close()
            raise

    def send(self, *frames: bytes) -> None:
        for frame in frames:
            with suppress(OSError):  # A frame that the device refuses is one that was lost.
                self._socket.send(frame)

    def hear(self, seconds: float) -> Iterator[Heard]:
        end, poller = time.monotonic() + seconds, select.poll()
        poller.register(self._socket, select.POLLIN)
        while (left := end - time.monotonic()) > 0:
            if poller.poll(left * 1000):
                yield from self.waiting()

    def waiting(self) -> Iterator[Heard]:
        with suppress(OSError):
            for _ in range(256):
                data, (_, _, direction, *_) = self._socket.recvfrom(_KEPT_BYTES)
                yield Heard(data, direction == socket.PACKET_OUTGOING)

    def close(self) -> None:
        self._socket.close()


@contextmanager
def legs(mtus: Mapping[str, int]) -> Iterator[None]:
    """Make a veth for each name, and put this thread where their other ends have the same names.

    That namespace has no name and no address. It goes with the last line that is opened in it, and
    takes the veths along, even if the agent is killed.
    """
    with spaces.nameless() as home:
        with suppress(FileNotFoundError):
            Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")
        commands = []
        for index, (name, mtu) in enumerate(mtus.items(), _FIRST_INDEX):
            # A bridge takes the lowest MAC among its ports, and the host's own must not change.
            peer = f"name {name} mtu {mtu} address fe:{os.urandom(5).hex(':')} netns {home}"
            commands.append(f"link add {name} index {index} mtu {mtu} type veth peer {peer}\n")
            commands.append(f"link set {name} arp off up\n")
        programs.run("ip", "-batch", "-", text="".join(commands))
        yield


def _filter(port: int) -> bytes:
    """Classic BPF. Each test is of the value last loaded, and jumps so far if true or if false."""
    steps = [
        (_HALF, 0, 0, 12),
        (_EQUALS, 15, 0, ARP),
        (_EQUALS, 0, 7, IPV4),
        *((_BYTE, 0, 0, 23), (_EQUALS, 12, 0, ICMP)),
        *((_HALF, 0, 0, 34), (_EQUALS, 10, 0, port)),
        *((_HALF, 0, 0, 36), (_EQUALS, 8, 0, port), (_EQUALS, 7, 8, DHCP_CLIENT[4])),
        (_EQUALS, 0, 7, IPV6),
        *((_BYTE, 0, 0, 20), (_EQUALS, 4, 0, ICMPV6)),
        *((_HALF, 0, 0, 54), (_EQUALS, 2, 0, port)),
        *((_HALF, 0, 0, 56), (_EQUALS, 0, 1, port)),
        (_RETURN, 0, 0, _KEPT_BYTES),
        (_RETURN, 0, 0, 0),
    ]
    return b"".join(struct.pack("HBBI", *step) for step in steps)
