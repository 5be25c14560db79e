"""What this machine can do, and so which switch a lab runs on."""

import os
import shutil
import socket
import struct
import subprocess
from collections.abc import Callable
from pathlib import Path

from quantum.hints import nearest, shown
from quantum.lab import linux
from quantum.lab.errors import LabError
from quantum.lab.places import environment

SWITCHES = ("ovs", "linuxbridge")
DATAPATHS = ("system", "netdev")

_PACKAGES = {
    "busybox": "busybox",
    "dhclient": "isc-dhcp-client",
    "dropbear": "dropbear-bin",
    "ip": "iproute2",
    "mount": "mount",
    "nft": "nftables",
    "ping": "iputils-ping",
    "setsid": "util-linux",
    "unshare": "util-linux",
    "ovs-vswitchd": "openvswitch-switch",
}
_NETLINK_GENERIC = 16
_REQUEST = 1
_GENL_ID_CTRL = 16
_CTRL_CMD_GETFAMILY = 3
_CTRL_ATTR_FAMILY_NAME = 2


def require(*programs: str) -> None:
    if lack := next(filter(None, map(_missing, programs)), None):
        raise LabError(f"The lab cannot run: {lack}.")


def choose(switch: str | None, datapath: str | None) -> tuple[str, str | None, bool]:
    """The first switch and datapath that fit and work here, and whether they can have VLANs."""
    for noun, asked, known in (("switch", switch, SWITCHES), ("datapath", datapath, DATAPATHS)):
        if asked and asked not in known:
            raise LabError(f"The lab has no {noun} {shown(asked)}. {nearest(asked, known)}")
    if switch == "linuxbridge" and datapath:
        raise LabError("Only Open vSwitch has a datapath to choose. Leave --datapath out.")
    require("ip", "mount", "nft", "setsid", "unshare")
    obstacles: dict[tuple[str, str | None], Callable[[], str | None]] = {
        ("linuxbridge", None): _no_vlans,
        ("ovs", "system"): lambda: _missing("ovs-vswitchd") or _no_ovs_module(),
        ("ovs", "netdev"): lambda: _missing("ovs-vswitchd") or _no_taps(),
    }
    fitting = [c for c in obstacles if switch in (None, c[0]) and datapath in (None, c[1])]
    for choice in fitting:
        if not _tried(obstacles[choice]):
            return *choice, True
    if ("linuxbridge", None) in fitting:
        return "linuxbridge", None, False
    reasons = "".join(f"\n  {_options(c)}: {_tried(obstacles[c])}." for c in fitting)
    possible = [_options(c) for c, obstacle in obstacles.items() if not (c[1] and _tried(obstacle))]
    mend = f"\nWhat works here: {', or '.join(possible)}."
    raise LabError(f"This machine cannot run the lab with:{reasons}{mend}")


def can_filter(switch: str) -> bool:
    """Linux bridges need br_netfilter. Loading it would change how this machine's own behave."""

    def lack() -> str | None:
        zoning = "add table inet t; add chain inet t c; add rule inet t c ct zone set 1"
        tried = subprocess.run(["nft", "--check", zoning], capture_output=True, env=environment())
        return "filters" if tried.returncode or not Path("/proc/sys/net/bridge").exists() else None

    return switch != "linuxbridge" or not _tried(lack)


def _options(choice: tuple[str, str | None]) -> str:
    return f"--switch {choice[0]}" + (f" --datapath {choice[1]}" if choice[1] else "")


def _tried(obstacle: Callable[[], str | None]) -> str | None:
    """Look for an obstacle in a network namespace that vanishes afterwards."""

    def unshare_and_try() -> str | None:
        try:
            linux.unshare(linux.CLONE_NEWNET)
        except OSError as error:
            raise LabError(
                f"Cannot make a network namespace: {error.strerror}. The lab needs root, and in a "
                "container it needs privileges (`docker run --privileged`)."
            ) from None
        return obstacle()

    return linux.on_own_thread(unshare_and_try)


def _missing(program: str) -> str | None:
    if shutil.which(program, path=environment()["PATH"]):
        return None
    return f"{program} is not installed (`apt-get install {_PACKAGES[program]}`)"


def _no_vlans() -> str | None:
    def makes(*words: str) -> bool:
        command = ["ip", "link", "add", *words]
        return subprocess.run(command, capture_output=True, env=environment()).returncode == 0

    if not makes("probe", "type", "bridge", "vlan_filtering", "1"):
        return "the kernel has no bridge with VLAN filtering"
    if not makes("link", "probe", "type", "vlan", "id", "2"):
        return "the kernel has no VLAN devices (module 8021q)"
    return None


def _no_ovs_module() -> str | None:
    """Asking for its netlink family also loads the module, if there is one."""
    name = b"ovs_datapath\0"
    attribute = struct.pack("=HH16s", 4 + len(name), _CTRL_ATTR_FAMILY_NAME, name)
    body = struct.pack("=BBxx", _CTRL_CMD_GETFAMILY, 1) + attribute
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_GENERIC) as netlink:
        netlink.send(struct.pack("=IHHII", 16 + len(body), _GENL_ID_CTRL, _REQUEST, 0, 0) + body)
        found = struct.unpack_from("=IH", netlink.recv(8192))[1] == _GENL_ID_CTRL
    return None if found else "the kernel has no Open vSwitch datapath (module openvswitch)"


def _no_taps() -> str | None:
    try:
        os.close(os.open("/dev/net/tun", os.O_RDWR))
    except OSError as error:
        return f"/dev/net/tun cannot be opened ({error.strerror})"
    return None
