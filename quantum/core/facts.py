"""What a request has done so far, for the rules that follow from it."""

from typing import Literal, NamedTuple

from quantum.model import Port, Segment
from quantum.model.hoststate import Role
from quantum.model.resources import Owned


class Edit(NamedTuple):
    """A record was made (`old` is None), changed, or deleted (`new` is None)."""

    old: Owned | None
    new: Owned | None


class Move(NamedTuple):
    """A port's binding on a host began or ended."""

    port: Port
    host: str
    segment: Segment
    role: Role
    arrived: bool
    alone: bool
    """It is the segment's first on the host, or was its last."""


class HostChanged(NamedTuple):
    """A host registered anew, was enabled or evicted, or as a network host was lost or
    came back."""

    host: str
    only_life: bool = False
    """It was lost or came back, and is otherwise as it was."""


class Unhosted(NamedTuple):
    """A network or a router may need another network host. It may also have been deleted."""

    kind: Literal["network", "router"]
    id: str


Fact = Edit | Move | HostChanged | Unhosted
