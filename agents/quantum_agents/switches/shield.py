"""Keeps the host's own network stack and its guests from hearing each other.

A bridge hands some frames to the stack whatever it is told, and Open vSwitch's userspace datapath
hands it all. So each device that carries guests' frames joins a link group, which fixed rules
drop. A new device then costs no change of rules.
"""

import logging
from pathlib import Path
from typing import Any

from quantum_agents.switches import programs
from quantum_agents.switches.links import Link, LinkError

log = logging.getLogger(__name__)

PORT_GROUP = 0x7174_0001
BRIDGE_GROUP = 0x7174_0002

_TABLE = "quantum_shield"
_NO_IP = (
    ("ipv4", "rp_filter", "1"),  # With no address on the device, it refuses every source.
    # These two outlast a write to `all/disable_ipv6`, which reloading sysctl.conf may do.
    ("ipv6", "addr_gen_mode", "1"),
    ("ipv6", "accept_ra", "0"),
    ("ipv6", "disable_ipv6", "1"),
)


class Shield:
    def __init__(self, family: str, inward_hook: str) -> None:
        """The nftables family and hook by which frames from a switch's ports reach the stack."""
        self._family = family
        self._hook = inward_hook
        self._listing: str | None = None

    @property
    def raised(self) -> bool:
        return self._listing is not None

    def ensure(self) -> None:
        if self.raised:
            return
        table = f"table {self._family} {_TABLE}"
        rules = f"""
            {table}
            delete {table}
            {table} {{
                chain to_host {{
                    type filter hook {self._hook} priority -450; iifgroup {PORT_GROUP} drop
                }}
                chain from_host {{
                    type filter hook output priority -450; oifgroup {PORT_GROUP} drop
                }}
            }}
        """
        programs.run("nft", "-f", "-", text=rules)
        self._listing = self._list(fine=(0,))

    def audit(self) -> None:
        if self.raised and self._list(fine=(0, 1)) != self._listing:
            log.warning("Something changed the nftables table %s. Restoring it.", _TABLE)
            self._listing = None

    def _list(self, fine: tuple[int, ...]) -> str:
        return programs.run("nft", "list", "table", self._family, _TABLE, fine=fine)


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
