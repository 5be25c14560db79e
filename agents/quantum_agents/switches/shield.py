"""Keeps the host's own network stack and its guests from hearing each other.

A bridge hands some frames to the stack whatever it is told, and Open vSwitch's userspace datapath
hands it all. So each device that carries guests' frames joins a link group, which fixed rules
drop. A new device then costs no change of rules.
"""

from pathlib import Path
from typing import Any

from quantum_agents.switches.links import Link, LinkError

PORT_GROUP = 0x7174_0001
BRIDGE_GROUP = 0x7174_0002
NIC_GROUP = 0x7174_0003
"""An uplink, for as long as it is a port of a flat network's bridge."""

_NO_IP = (
    ("ipv4", "rp_filter", "1"),  # With no address on the device, it refuses every source.
    # These two outlast a write to `all/disable_ipv6`, which reloading sysctl.conf may do.
    ("ipv6", "addr_gen_mode", "1"),
    ("ipv6", "accept_ra", "0"),
    ("ipv6", "disable_ipv6", "1"),
)


def hush(link: Link, group: int, mtu: int) -> dict[str, Any]:
    """The attributes to set for a device to be behind the shield, with this MTU."""
    wanted: dict[str, Any] = {}
    if link.group != group:
        wanted["group"] = group
    if link.arp:
        wanted["arp"] = False
    if link.mtu != mtu:
        wanted["mtu"] = mtu
    return wanted


def disable_ip(link: Link) -> None:
    """Call this after setting the MTU: the kernel forgets it while that is under IPv6's least."""
    for family, setting, value in _NO_IP:
        try:
            Path("/proc/sys/net", family, "conf", link.name, setting).write_text(value)
        except FileNotFoundError:
            return
        except OSError as error:
            raise LinkError(f"turn off IP on {link.name}", error.errno or 0) from None
