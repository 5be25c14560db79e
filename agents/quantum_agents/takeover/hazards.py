"""Finds what would undo a takeover later, or could not be moved."""

import os
from contextlib import suppress
from pathlib import Path

from quantum_agents.takeover import holdings
from quantum_agents.takeover.holdings import Holdings
from quantum_agents.takeover.steps import Link

_DHCP_CLIENTS = {"dhclient", "dhcpcd", "udhcpc", "udhcpc6"}


def hazard(nic: Link, held: Holdings) -> str:
    """Why the interface must be left alone, if it must."""
    if nic.master:
        return "it is a port of another bridge, bond or switch"
    if nic.is_bridge:
        return "it is itself a bridge"
    if all(address.is_automatic for address in held.addresses):
        return ""
    for address in held.addresses:
        if address.is_leased:
            return f"its address {address} is leased, and the DHCP client would not follow it"
    for route in held.routes:
        if route.is_leased:
            return f"its route to {route} is leased, and the DHCP client would not follow it"
        if route.names_a_nexthop_object:
            return f"its route to {route} uses a nexthop object"
    if holdings.named_by_a_rule(nic.name):
        return "a rule in `ip rule` names it"
    if manager := _manager(nic) or _dhcp_client(nic):
        return f"{manager} manages it, and would put its addresses back"
    return ""


def _manager(nic: Link) -> str:
    if "managed=true" in _lines(Path(f"/run/NetworkManager/devices/{nic.index}")):
        return "NetworkManager"
    state = _lines(Path(f"/run/systemd/netif/links/{nic.index}"))
    return "systemd-networkd" if any(line.startswith("NETWORK_FILE=") for line in state) else ""


def _dhcp_client(nic: Link) -> str:
    """Some set an address that looks permanent."""
    here = Path("/proc/thread-self/ns/net").readlink()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            words = os.fsdecode((process / "cmdline").read_bytes()).replace("\0", " ").split()
            programs = {Path(word).name.rstrip(":") for word in words[:2]} & _DHCP_CLIENTS
            named = nic.name in words or f"-i{nic.name}" in words
            if programs and named and (process / "ns/net").readlink() == here:
                return programs.pop()
    return ""


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text(errors="replace").splitlines()
    return []
