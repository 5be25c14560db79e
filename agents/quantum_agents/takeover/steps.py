"""The steps that put a bridge over an interface, and the one way back from any of them."""

import errno
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from pyroute2 import IPRoute, NetlinkError

from quantum_agents.takeover import holdings
from quantum_agents.takeover.holdings import Holdings

_GROUP = 0x51544B4F  # Unlike an alias, it is set in the same instant as the bridge is made.
_ALIAS = "Quantum's bridge over "


class Link(Struct, frozen=True, kw_only=True):
    index: int
    name: str
    mac_address: str
    mtu: int
    up: bool
    master: int
    is_bridge: bool
    ours: bool
    over: str
    """Of a bridge of ours: the interface whose addresses it has."""


class Journal(Struct, frozen=True, kw_only=True):
    """All that it takes to make the change, or to undo it."""

    bridge: str
    interface: Link
    holdings: Holdings


def find(which: str | int) -> Link | None:
    try:
        (found,) = _link("get", **{"index" if isinstance(which, int) else "ifname": which})
    except OSError as error:
        if error.errno == errno.ENODEV:
            return None
        raise
    return Link(
        index=found["index"],
        name=found.get("ifname"),
        mac_address=found.get("address") or "",
        mtu=found.get("mtu"),
        up=bool(found["flags"] & 1),
        master=found.get("master") or 0,
        is_bridge=found.get(("linkinfo", "kind")) == "bridge",
        ours=found.get("group") == _GROUP,
        over=str(found.get("ifalias") or "").removeprefix(_ALIAS),
    )


def make_bridge(journal: Journal) -> None:
    nic = journal.interface
    _link(
        "add",
        ifname=journal.bridge,
        kind="bridge",
        group=_GROUP,
        address=nic.mac_address,
        mtu=nic.mtu + 1,
        br_stp_state=0,
        br_forward_delay=0,
        br_mcast_snooping=0,
    )
    # An MTU that has been changed stays, whatever ports come and go.
    _link("set", index=_bridge(journal), mtu=nic.mtu, ifalias=_ALIAS + nic.name)


def copy_settings(journal: Journal) -> None:
    """Such as accept_ra and rp_filter. Some cannot be read, and some cannot be written."""
    for setting in Path("/proc/sys/net").glob("ipv[46]/conf"):
        with suppress(FileNotFoundError):
            for source in sorted((setting / journal.interface.name).iterdir()):
                with suppress(OSError):
                    target = setting / journal.bridge / source.name
                    if (value := source.read_text()) != target.read_text():
                        target.write_text(value)


def copy_addresses(journal: Journal) -> None:
    """While the interface still has them, so that no route loses its source address."""
    journal.holdings.give_addresses(_bridge(journal))
    _link("set", index=_bridge(journal), state="up")


def enslave(journal: Journal) -> None:
    _link("set", index=journal.interface.index, master=_bridge(journal), state="up")


def strip_interface(journal: Journal) -> None:
    _bridge(journal)  # It raises if the agent was frozen, and the watchdog has undone the rest.
    holdings.strip(journal.interface.index)


def copy_routes(journal: Journal) -> None:
    journal.holdings.give_routes(_bridge(journal))


STEPS: tuple[Callable[[Journal], None], ...] = (
    make_bridge,
    copy_settings,
    copy_addresses,
    enslave,
    strip_interface,
    copy_routes,
)


def undo(journal: Journal) -> None:
    """It can be repeated. The bridge goes last: while that stands, there may be more to do."""
    bridge, nic = find(journal.bridge), find(journal.interface.index)
    bridge = bridge if bridge and bridge.ours else None
    if nic:
        if bridge and nic.master == bridge.index:
            _link("set", index=nic.index, master=0)
        _link("set", index=nic.index, state="up" if journal.interface.up else "down")
        journal.holdings.give_addresses(nic.index)
    try:
        if bridge:
            holdings.strip(bridge.index)
    finally:
        try:
            if nic:
                journal.holdings.give_routes(nic.index)
        finally:
            if bridge:
                _link("del", index=bridge.index)


def _bridge(journal: Journal) -> int:
    return socket.if_nametoindex(journal.bridge)


def _link(verb: str, **arguments: Any) -> list[Any]:
    try:
        with IPRoute() as kernel:
            return list(kernel.link(verb, **arguments))
    except NetlinkError as error:
        raise OSError(*error.args[:2]) from None
