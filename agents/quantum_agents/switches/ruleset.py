"""Changes nftables, and tells whether anyone else has. Listing big tables to see takes long."""

import errno
import re
import socket

from quantum_agents import netlink, survey
from quantum_agents.switch import SwitchUnavailable
from quantum_agents.switches import libnftables, programs

_EVENTS = 1 << 6  # NFNLGRP_NFTABLES, as a mask.
_DELETE_TABLE = 0xA02
_ELEMENTS_ALONE = re.compile(r"((add|delete) element .*\n)+")
# In characters. A longer script gains little from the library, whose call has no time limit.
_SMALL = 4096

_own_changes = 0


def load(script: str) -> None:
    """Carry out all of it or none, in this thread's namespace."""
    is_small = len(script) <= _SMALL and _ELEMENTS_ALONE.fullmatch(script)
    if not is_small or libnftables.run(script):
        programs.run("nft", "-f", "-", text=script)


def change(script: str) -> None:
    """Load it on the host, as one of the agent's own changes."""
    global _own_changes
    before = _generation()
    load(script)
    if before is not None and _generation() == before + 1:
        _own_changes += 1


def has_table(family: str, name: str) -> bool:
    try:
        return (family, name) in survey.table_names()
    except OSError as error:
        raise SwitchUnavailable(f"Cannot list nftables' tables: {error.strerror}.") from None


def others_changes() -> object:
    """Two of these are equal only if no one else has changed the host's nftables in between."""
    generation = _generation()
    return object() if generation is None else generation - _own_changes


def _generation() -> int | None:
    """The kernel's count of transactions."""
    try:
        return survey.rules_generation()
    except OSError:
        return None


class Deletions:
    """Hears at once of a table's deletion, which should not wait for the next audit."""

    def open(self) -> None:
        self._events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.NETFILTER)
        self._events.bind((0, _EVENTS))
        self._events.setblocking(False)

    def fileno(self) -> int:
        return self._events.fileno()

    def lost_a_table(self) -> bool:
        """Whether one may have been deleted since the last call, as a flush deletes all."""
        lost = False
        while True:
            try:
                data = self._events.recv(1 << 16)
            except BlockingIOError:
                return lost
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                lost, data = True, b""
            lost |= any(kind == _DELETE_TABLE for kind, _, _ in netlink.messages(data))
