"""Real packets: sending them from one place, and seeing where they arrive."""

import math
import os
import re
import socket
import struct
import tempfile
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self

from quantum.lab.errors import LabError
from quantum.lab.places import Place
from quantum.lab.processes import wait_until

_ETH_P_ALL = 0x0003
_ETH_P_IP = 0x0800
_ETH_P_ARP = 0x0806
_VXLAN_PORT = 4789
_SO_RCVBUFFORCE = 33
_SOL_PACKET = 263
_PACKET_AUXDATA = 8
_TP_STATUS_VLAN_VALID = 0x10
_SECONDS = 30  # For what should arrive. Only a failure waits that long.


def _tries(seconds: float) -> Iterator[float]:
    """How long each try may take. One that came too early is no verdict, and may never recover.

    A sender with no address, route or neighbour yet fails at once. A router that had no way there
    yet sends the flow outside, and goes on translating it.
    """
    deadline, longest = time.monotonic() + seconds, 2
    yield min(seconds, longest)
    while (left := deadline - time.monotonic() - 0.1) > 0:
        time.sleep(0.1)
        yield min(left, longest := 2 * longest)


def ping(source: Place, address: str, *, seconds: int = _SECONDS, size: int | None = None) -> bool:
    """Whether a reply comes in time. A `size` is sent unfragmented."""
    sizing = ["-M", "do", "-s", str(size)] if size else []
    once = ["ping", "-nq", "-c", "1", "-i", "0.2", *sizing, address]
    return any(
        source.run(*once, "-w", str(math.ceil(wait)), check=False).returncode == 0
        for wait in _tries(seconds)
    )


def connect(
    source: Place, to: tuple[str, int], seconds: float = _SECONDS, device: str = ""
) -> socket.socket:
    """A TCP connection, whose own timeout is `seconds` too."""
    failure = OSError()
    for wait in _tries(seconds):
        client = source.socket(socket.AF_INET6 if ":" in to[0] else socket.AF_INET)
        try:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
            client.settimeout(wait)
            client.connect(to)
        except OSError as error:
            client.close()
            failure = error
        else:
            client.settimeout(seconds)
            return client
    raise failure


def tcp(
    source: Place,
    target: Place,
    address: str,
    *,
    port: int = 0,
    size: int = 1 << 18,
    seconds: float = _SECONDS,
) -> bool:
    """Whether random bytes that `source` sends to `address` reach `target` intact."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    sent = os.urandom(size)
    with target.socket(family) as listener:
        listener.settimeout(seconds)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("", port))
        listener.listen()
        try:
            with (
                connect(source, (address, listener.getsockname()[1]), seconds) as client,
                listener.accept()[0] as server,
                ThreadPoolExecutor(1) as sender,
            ):
                server.settimeout(seconds)
                sender.submit(client.sendall, sent)
                with server.makefile("rb") as received:
                    return received.read(size) == sent
        except OSError:
            return False


class Frame(NamedTuple):
    source: str
    destination: str
    vlan: int | None
    ethertype: int
    payload: bytes


class Capture:
    """Within a `with` block, gathers the frames that cross a device, in both directions."""

    def __init__(self, place: Place, device: str, *, entering: bool = False) -> None:
        """With `entering`, only those that the device receives."""
        self._entering = entering
        self._place = place
        self._device = device
        self._frames: list[Frame] = []

    def __enter__(self) -> list[Frame]:
        """The list is filled when the block ends, and by `read`."""
        with ExitStack() as undo:
            self._socket = undo.enter_context(self._place.socket(socket.AF_PACKET, socket.SOCK_RAW))
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 32 << 20)
            self._socket.setsockopt(_SOL_PACKET, _PACKET_AUXDATA, 1)
            self._socket.bind((self._device, _ETH_P_ALL))
            self._socket.setblocking(False)
            undo.pop_all()
        return self._frames

    def __exit__(self, *exception: object) -> None:
        with self._socket:
            self.read()

    def read(self) -> list[Frame]:
        """All the frames so far."""
        with suppress(BlockingIOError):
            while True:
                data, notes, _, (_, _, kind, *_) = self._socket.recvmsg(1 << 16, 64)
                if not (self._entering and kind == socket.PACKET_OUTGOING):
                    self._frames.append(_frame(data, notes[0][2]))
        return self._frames


def _frame(data: bytes, auxiliary: bytes) -> Frame:
    """A tag is either still in the frame or, once the kernel has parsed it, beside it."""
    status, tag = struct.unpack_from("=I12xH", auxiliary)
    vlan, body = None, data[12:]
    if status & _TP_STATUS_VLAN_VALID:
        vlan = tag & 0xFFF
    elif body[:2] == b"\x81\x00":
        vlan, body = int.from_bytes(body[2:4]) & 0xFFF, body[4:]
    return Frame(data[6:12].hex(":"), data[:6].hex(":"), vlan, int.from_bytes(body[:2]), body[2:])


def tunnelled(frame: Frame) -> Frame | None:
    """The frame that this one carries by VXLAN over IPv4, with the VNI as its `vlan`."""
    packet = frame.payload
    if frame.ethertype != _ETH_P_IP or packet[9] != socket.IPPROTO_UDP:
        return None
    if packet[22:24] != _VXLAN_PORT.to_bytes(2):
        return None
    return _frame(packet[36:], bytes(20))._replace(vlan=int.from_bytes(packet[32:35]))


def arp_replies(source: Place, address: str, sender: str) -> list[str]:
    """The MAC in each answer to one ARP request from eth0, whose own address is `sender`."""
    wanted, header = socket.inet_aton(address), bytes.fromhex("0001 0800 06 04")
    capture = Capture(source, "eth0")
    with source.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as line, capture:
        line.bind(("eth0", 0))
        question = line.getsockname()[4] + socket.inet_aton(sender) + bytes(6) + wanted
        line.sendto(header + b"\0\1" + question, ("eth0", _ETH_P_ARP, 0, 0, b"\xff" * 6))

        def answers() -> list[str]:
            return [
                frame.payload[8:14].hex(":")
                for frame in capture.read()
                if frame.payload[:8] == header + b"\0\2" and frame.payload[14:18] == wanted
            ]

        wait_until(answers, 5)
        wait_until(lambda: len(answers()) > 1, 0.3)  # A second owner may be slower.
        return answers()


def broadcast(
    source: Place, among: Collection[Place], expect: Collection[Place] = ()
) -> set[Place]:
    """Which of `among` hear a broadcast on eth0. It is repeated until those to `expect` have."""
    mark = os.urandom(18)
    with ExitStack() as stack:
        captures = {place: Capture(place, "eth0") for place in among}
        for capture in captures.values():
            stack.enter_context(capture)
        sender = stack.enter_context(source.socket(socket.AF_PACKET, socket.SOCK_DGRAM))
        sender.bind(("eth0", 0))
        # An ARP request from and for no address, which every port's filter passes.
        probe = bytes.fromhex("0001 0800 06 04 0001") + sender.getsockname()[4] + bytes(14) + mark

        def heard() -> set[Place]:
            sender.sendto(probe, ("eth0", _ETH_P_ARP, 0, 0, b"\xff" * 6))
            return {
                place
                for place, capture in captures.items()
                if any(mark in frame.payload for frame in capture.read())
            }

        wait_until(lambda: heard() >= set(expect), _SECONDS)
        # A frame that leaks may take a slower path than one that belongs.
        wait_until(lambda: heard() > set(expect), 0.3)
        return heard()


class Stream:
    """Within a `with` block, pings every 10 ms. Afterwards `lost` counts the unanswered."""

    def __init__(self, source: Place, address: str) -> None:
        self._source = source
        self._address = address
        self.lost = 0

    def __enter__(self) -> Self:
        if not ping(self._source, self._address):
            raise LabError(f"{self._source} does not reach {self._address} to begin with.")
        with ExitStack() as stack:
            self._output = stack.enter_context(tempfile.TemporaryFile()).fileno()
            # Sequence numbers have 16 bits, which is ten minutes' worth.
            command = ["ping", "-n", "-i", "0.01", "-c", "65000", self._address]
            stack.callback(self._source.popen(*command, stdout=self._output).kill)
            self.wait(1)
            self._running = stack.pop_all()
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        with self._running:
            if kind is None:
                self.wait()  # Or an outage that lasted to the end would not show as a gap.
            answered = self._answered()
            self.lost = max(answered) - len(answered)

    def wait(self, replies: int = 20) -> None:
        """Return after this many more replies."""
        goal = len(self._answered()) + replies
        if not wait_until(lambda: len(self._answered()) >= goal, _SECONDS):
            raise LabError(f"{self._address} has stopped answering {self._source}.")

    def _answered(self) -> set[int]:
        output = os.pread(self._output, os.fstat(self._output).st_size, 0)
        return {int(number) for number in re.findall(rb"bytes from .* icmp_seq=(\d+) ", output)}
