"""The contract of a service: something that a Linux host runs for guests, such as DHCP.

A service lives in network namespaces, and meets the switch only by its legs. So it works alike on
every switch, and goes on working while the agent is stopped.
"""

import hashlib
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from quantum.client import Client
from quantum.model.filters import MemberKey
from quantum.model.hostrouter import RouterReport, Surrender
from quantum.model.hoststate import HostPort, HostState, Lease
from quantum.model.questions import Answer

LEG_NAME = re.compile(r"ql[0-9a-f]{12}")


def leg_name(*words: str) -> str:
    """The name of a leg's end on the switch: the same for the same words, on every start."""
    return "ql" + hashlib.blake2b(" ".join(words).encode(), digest_size=6).hexdigest()


class Leg(Struct, frozen=True, kw_only=True):
    """A veth that a service makes, and whose end on the host the switch joins to a segment."""

    segment_id: str
    pinned_mac: str = ""
    """Frames for this MAC come here and go nowhere else, whoever else is heard using it."""


class Delta(Struct, frozen=True, kw_only=True):
    """The keys of what has come, gone or changed between two states."""

    before: HostState
    networks: set[str]
    ports: set[str]
    peers: set[str]
    routers: set[str]
    groups: set[str]
    members: set[MemberKey]


@dataclass(frozen=True)
class Surroundings:
    host: str
    folder: Path
    """The agent's state folder. A service keeps to a folder of its own inside."""
    client: Client
    """For other threads alone, as the server may be slow or away."""
    leg_fault: Callable[[str], str | None]
    """Empty if the leg is wired and its segment works, else why not. None while on its way."""
    tell: Callable[[Lease | RouterReport | Surrender | Answer], None]
    """Sends news to the server, whenever that can be done. Any thread may call it."""
    in_touch: Callable[[], bool]
    """Whether the last request for the host's state was answered."""
    wake: Callable[[], None]
    """Has `step` called soon. Any thread may call it."""


class Service:
    """One thread calls it. A failure is a verdict or a problem, never an exception."""

    def __init__(self, around: Surroundings) -> None:
        self.around = around
        self.legs: dict[str, Leg] = {}
        """By name, all that should be. `want` keeps it whole, as any other leg is cut off."""
        self.reconsidered: set[str] = set()
        """Ports whose verdict may have changed. The loop empties it."""
        self.sites: dict[str, frozenset[str]] = {}
        """Each namespace that is ready for guests to ask for metadata in, and its segments."""

    def start(self) -> None:
        """Called once, before all else. Raises `ConfigError` if this host can never run it."""

    def want(self, state: HostState, delta: Delta) -> None:
        """Note what is wanted, and touch nothing. The first call names everything."""

    def legs_changed(self, names: Collection[str]) -> None:
        """`leg_fault` has a new answer for these, which may be any service's."""

    def step(self) -> bool:
        """Do one piece of the work, so that no tap waits long. False if there was none."""
        return False

    def audit(self) -> None:
        """Every few seconds: look for damage, and mark it and all that failed for `step`."""

    def verdict(self, port: HostPort) -> str | None:
        """Why it does not serve a guest's port, or why a port of its own does not work.

        Empty if all is well, or if the port is none of its business. None if it is too soon to say:
        the port then keeps its status, so a restart does not show as an outage.
        """
        return ""

    @property
    def problems(self) -> tuple[str, ...]:
        return ()


def delta(before: HostState, after: HostState) -> Delta:
    def differ(old: Mapping[str, object], new: Mapping[str, object]) -> set[str]:
        if old is new:
            return set()
        changed = {
            id for id, item in new.items() if (was := old.get(id)) is not item and was != item
        }
        return changed | (old.keys() - new.keys())

    return Delta(
        before=before,
        networks=differ(before.networks, after.networks),
        ports=differ(before.ports, after.ports),
        peers=differ(before.peers, after.peers),
        routers=differ(before.routers, after.routers),
        groups=differ(before.groups, after.groups),
        members=before.members.differences(after.members),
    )
