"""The kernel's connection tracking, as the filter needs it."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from quantum.model.filters import PortFilter
from quantum_agents.switch import SwitchUnavailable
from quantum_agents.switches import programs
from quantum_agents.switches.linuxbridge import marks

log = logging.getLogger(__name__)

_NEEDS = """table inet quantum_probe {
    chain zoning { type filter hook prerouting priority -450; ct zone set 1; }
    chain keeping { type nat hook postrouting priority -199; snat ip to ip saddr; }
}
"""
_MOST_ONE_BY_ONE = 8  # Each runs a program that reads the whole table, while the host waits.
_OPENED_HERE = f"{marks.of_port(0) ^ marks.OPENER:#x}/0xff000000"
_OR_ELSE = "or turn the port's security off."


def obstacle() -> str:
    """Why this kernel can enforce no filter, if it cannot."""
    # Loading the module would show the host's firewall every bridge, so that is not done here.
    if not Path("/proc/sys/net/bridge/bridge-nf-call-iptables").exists():
        return (
            "This host cannot filter the port without the kernel module br_netfilter. "
            f"Run `modprobe br_netfilter` there, {_OR_ELSE}"
        )
    try:
        programs.run("nft", "--check", "-f", "-", text=_NEEDS)
    except SwitchUnavailable:
        return (
            "This host cannot filter the port, as its nftables lacks the inet family, NAT or "
            f"conntrack zones. Use a kernel that has them, {_OR_ELSE}"
        )
    return ""


def forget(zone: int, arriving: PortFilter, beside: Iterable[PortFilter]) -> None:
    """Drop what is left of a moving guest's TCP connections from an earlier stay on this host.

    Their sequence numbers have gone on since, so conntrack would call every packet invalid. Those
    with a guest `beside` it have been tracked all along, and stay. But if it had opened very many
    from here, all of those go.
    """
    local = {address for port in beside for address in _addresses(port)}
    try:
        for address in _addresses(arriving):
            _conntrack("-D", zone, "-d", address, "--mark", "0/0xff000000")  # No local opener.
            opened = _conntrack("-L", zone, "-s", address)
            others = set(re.findall(r"(?m)^.*? dst=(\S+)", opened)) - local
            if len(others) > _MOST_ONE_BY_ONE:
                _conntrack("-D", zone, "-s", address, "--mark", _OPENED_HERE)
                continue
            for other in others:
                _conntrack("-D", zone, "-s", address, "-d", other)
    except SwitchUnavailable as error:
        log.warning("A guest that moves back here may lose its connections. %s", error)


def _addresses(port: PortFilter) -> list[str]:
    prefixes = (source.prefix.partition("/") for source in port.sources)
    return [address for address, _, size in prefixes if size == ("128" if ":" in address else "32")]


def _conntrack(verb: str, zone: int, *selection: str) -> str:
    fine = (0, 1)  # 1 if nothing matched.
    return programs.run("conntrack", verb, "-p", "tcp", "-w", str(zone), *selection, fine=fine)
