"""What the server asks a host while it walks a path, and what the host answers."""

from msgspec import Struct

MOST_SECONDS = 30


class GuestProbe(Struct, frozen=True):
    """Look at a guest's device, and ask the guest whether it has this address."""

    port_id: str
    address: str


class Knock(Struct, frozen=True):
    """Then send it one connection's first packet, through its switch and its filter."""

    port_id: str
    source: str
    protocol: int
    port: int = 0


class Crossing(Struct, frozen=True):
    """Trade frames with another host, which is asked the same."""

    segment_id: str
    peer: str

    @property
    def key(self) -> str:
        return f"{self.segment_id} {self.peer}"


class Neighbour(Struct, frozen=True):
    """Ask a segment whether anyone has an address."""

    segment_id: str
    address: str

    @property
    def key(self) -> str:
        return f"{self.segment_id} {self.address}"


class RouterProbe(Struct, frozen=True):
    router_id: str
    gateway: str = ""
    """An address on its external network, for it to ask for."""


Probe = GuestProbe | Knock | Crossing | Neighbour | RouterProbe


class Question(Struct, frozen=True, kw_only=True):
    id: str
    """The same for every host of one path."""
    seconds: float
    """For how long the server waits in all."""
    guests: tuple[GuestProbe, ...] = ()
    knocks: tuple[Knock, ...] = ()
    crossings: tuple[Crossing, ...] = ()
    neighbours: tuple[Neighbour, ...] = ()
    routers: tuple[RouterProbe, ...] = ()


class Trouble(Struct, frozen=True):
    text: str
    command: tuple[str, ...] = ()
    """What mends it, if run on the host as root."""


class Chain(Struct, frozen=True, kw_only=True):
    """Another program's firewall, through which guests' packets are forwarded."""

    name: str
    drops: bool
    """Whether it drops all that it does not know."""
    command: tuple[str, ...] = ()


class GuestSeen(Struct, frozen=True, kw_only=True):
    device: str = ""
    """Empty unless one is wired."""
    refusal: Trouble | None = None
    """Why none is."""
    missing: bool = False
    """The host has nothing like it."""
    rewired: bool = False
    """The agent has just had to put it right."""
    carrier: bool = False
    dhcp_fault: str = ""
    answers: bool | None = None
    """For its address. None if it was not asked."""
    uses: tuple[str, ...] = ()
    """If it does not, the addresses that it was heard with."""
    other_mac: str = ""
    """The one that it answers with, unless that is its port's."""
    switched: bool | None = None
    """Whether the host's switch passes frames from it and to it. None if that was not tried."""
    delivered: bool | None = None
    """Whether the knock reached its device. None if none was sent."""
    reply: str = ""
    """To the knock: `open`, `closed`, `rejected`, or nothing."""
    sought: str = ""
    """The last address that it asked its network for meanwhile."""


class CrossingSeen(Struct, frozen=True, kw_only=True):
    met: bool
    """Whether any frame came from the peer."""
    largest: int
    """The size of the largest IP packet that did, or 0."""
    began_ago: float
    """Before the answer was sent."""
    ended_after: float
    """The question came. With these two the server can tell if both hosts listened at once."""


class RouterSeen(Struct, frozen=True, kw_only=True):
    state: str
    reason: str = ""
    floating_ips: tuple[str, ...] = ()
    gateways: dict[str, bool] = {}
    """Whether each that it asked for answered."""
    chains: tuple[Chain, ...] = ()


class Answer(Struct, frozen=True, kw_only=True):
    """What could not be looked at is left out."""

    question_id: str
    busy: bool = False
    """It has too many other questions, and has looked at nothing."""
    outage: str = ""
    """Why the host's switch cannot be read."""
    error: str = ""
    """Why some probes could not be sent."""
    repairs: tuple[str, ...] = ()
    """What the agent has put right in the last moments."""
    segments: dict[str, Trouble] = {}
    """Those that do not reach other hosts as they should."""
    chains: tuple[Chain, ...] = ()
    guests: dict[str, GuestSeen] = {}
    crossings: dict[str, CrossingSeen] = {}
    neighbours: dict[str, bool] = {}
    routers: dict[str, RouterSeen] = {}
