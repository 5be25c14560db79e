"""Offloads that the userspace datapath cannot cope with."""

import ctypes
import fcntl
import socket
import struct

from quantum_agents.switches.links import Link, LinkError

CHECKSUMS = 0x17
"""ETHTOOL_STXCSUM. It would not finish the sums."""
MERGING = 0x2C
"""ETHTOOL_SGRO. It would drop the merged packets, which are above the MTU."""

_SIOCETHTOOL = 0x8946


def turn_off(link: Link, offload: int) -> None:
    command = ctypes.create_string_buffer(struct.pack("II", offload, 0))
    request = struct.pack("16sP", link.name.encode(), ctypes.addressof(command)).ljust(40, b"\0")
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
            fcntl.ioctl(handle, _SIOCETHTOOL, request)
    except OSError as error:
        raise LinkError(f"turn off offload on {link.name}", error.errno or 0) from None
