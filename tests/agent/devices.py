"""Taps made by hand, and raw frames between them and anything else in a lab."""

import fcntl
import json
import os
import socket
import struct
from contextlib import suppress

from quantum.lab.probes import Capture
from quantum.lab.processes import wait_until
from tests.support.waiting import wait_for

BROADCAST = "ff:ff:ff:ff:ff:ff"
_TUNSETIFF, _IFF_TAP_NO_PI = 0x400454CA, 0x1002


class Tap:
    """The guest's side of a tap, as QEMU holds it. The device goes when this is closed."""

    def __init__(self, host, name):
        self.host, self.name = host, name
        self._file = host.call(self._open)

    def _open(self):
        file = os.fdopen(os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0)
        fcntl.ioctl(file, _TUNSETIFF, struct.pack("16sH", os.fsencode(self.name), _IFF_TAP_NO_PI))
        return file

    def send(self, frame):
        with suppress(OSError):  # It is down.
            self._file.write(frame)

    def frames(self):
        return list(iter(lambda: self._file.read(1 << 16), None))

    def heard(self):
        return b"".join(self.frames())

    def close(self):
        self._file.close()


class Nic:
    """A device of a guest, a host or the trunk."""

    def __init__(self, place, device="eth0"):
        self._capture = Capture(place, device)
        self._capture.__enter__()
        self._socket = place.socket(socket.AF_PACKET, socket.SOCK_RAW)
        self._socket.bind((device, 0))

    def send(self, frame):
        self._socket.send(frame)

    def frames(self):
        return self._capture.read()

    def heard(self):
        return b"".join(frame.payload for frame in self.frames())

    def close(self):
        with suppress(OSError):  # Its device has gone.
            self._capture.__exit__()
        self._socket.close()


def frame(payload, *, to=BROADCAST, source="02:00:00:00:99:99", tags=(), ethertype=0x88B5):
    header = bytes.fromhex((to + source).replace(":", ""))
    tagged = b"".join(struct.pack("!HH", *tag) for tag in tags)
    return header + tagged + struct.pack("!H", ethertype) + payload


def udp(source, destination, port):
    addresses = socket.inet_aton(source) + socket.inet_aton(destination)
    header = struct.pack("!BBHIBBH", 0x45, 0, 28, 0, 64, 17, 0) + addresses
    checksum = 0xFFFF - sum(struct.unpack("!10H", header)) % 0xFFFF
    return header[:10] + checksum.to_bytes(2) + addresses + struct.pack("!HHHH", 9, port, 8, 0)


def _arrives(sender, receivers, seconds, header):
    mark = os.urandom(46)

    def arrived():
        sender.send(frame(mark, **header))
        return any(mark in receiver.heard() for receiver in receivers)

    return wait_until(arrived, seconds)


def reaches(sender, receiver, **header):
    return _arrives(sender, [receiver], 20, header)


def misses(sender, *receivers, **header):
    return not _arrives(sender, receivers, 0.2, header)


def joined(one, other):
    return reaches(one, other) and reaches(other, one, source="02:00:00:00:99:98")


def apart(one, *others):
    return misses(one, *others) and all(misses(other, one) for other in others)


def parted(one, *others):
    """Whether they come apart. Open vSwitch takes a moment to drop the paths that it has cached."""
    return wait_until(lambda: apart(one, *others), 20)


def links(host):
    return {link["ifname"]: link for link in json.loads(host.run("ip", "-d", "-j", "a").stdout)}


def attach(lab, host, name, bridge, iface_id=None):
    """Put a device on a bridge and raise it, as libvirt does."""
    if lab.switch == "ovs":
        naming = ["--", "set", "interface", name, f"external_ids:iface-id={iface_id}"]
        adding = ["--if-exists", "del-port", name, "--", "add-port", bridge, name]
        host.run("ovs-vsctl", *adding, *(naming if iface_id else []))
    else:
        host.ip(f"link set {name} master {bridge}")
    host.ip(f"link set {name} up")


def configurations(lab, host):
    return lab.api.list("agent", host=host.name)[0]["configurations"]


def wait_for_stray(lab, host, name, why=""):
    def reported():
        strays = configurations(lab, host)["strays"]
        return any(stray["device"] == name and why in stray["reason"] for stray in strays)

    wait_for(reported, f"the stray {name} ({why})")


def wait_for_problem(lab, host, text):
    """A program that was under way when the fault came is first given its 20 s."""
    wait_for(lambda: text in " ".join(configurations(lab, host)["problems"]), f"'{text}'", 60)


def wait_for_reason(lab, port_id, text):
    wait_for(lambda: text in lab.api.get("port", port_id)["status_reason"], f"'{text}'")
    assert lab.api.get("port", port_id)["status"] == "DOWN"
