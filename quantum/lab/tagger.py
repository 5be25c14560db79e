"""An access port for a hardware switch, on any kernel: it tags one device's frames for a VLAN.

`python -m quantum.lab.tagger DEVICE VLAN BRIDGE` joins a tap to the bridge, and lasts as long as
the device does.
"""

import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
from contextlib import suppress

READY = "tagging"
_ETH_P_ALL = 0x0003
_TUNSETIFF = 0x400454CA
_TAP_WITHOUT_PREFIX = 0x1002
_MOST = 1 << 16


def serve(device: str, vlan: int, bridge: str) -> None:
    tag, name = struct.pack("!HH", 0x8100, vlan), "tag" + device.removeprefix("tap")
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_PREFIX))
    for setting in (["addrgenmode", "none"], ["mtu", "9000", "master", bridge, "up"]):
        subprocess.run(["ip", "link", "set", name, *setting], check=True)
    guest = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    guest.bind((device, _ETH_P_ALL))
    print(READY, flush=True)
    while True:
        ready = select.select([tap, guest.fileno()], [], [])[0]
        if guest.fileno() in ready:
            frame = guest.recv(_MOST)
            os.write(tap, frame[:12] + tag + frame[12:])
        if tap in ready:
            frame = os.read(tap, _MOST)
            if frame[12:14] == tag[:2] and int.from_bytes(frame[14:16]) & 0xFFF == vlan:
                with suppress(OSError):  # Too long for the guest, or its link is down.
                    guest.send(frame[:12] + frame[16:])


if __name__ == "__main__":
    with suppress(OSError):
        serve(sys.argv[1], int(sys.argv[2]), sys.argv[3])
