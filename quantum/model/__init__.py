"""Frozen records that the server, plugins, drivers and agents share. Nothing here does I/O."""

from quantum.model.binding import Address, Binding, Host, Vif
from quantum.model.events import Change, Event, PortArrived, PortLeft
from quantum.model.resources import FixedIp, HostRoute, Network, Pool, Port, Segment, Subnet
from quantum.model.settings import Secret, Settings

__all__ = [
    "Address",
    "Binding",
    "Change",
    "Event",
    "FixedIp",
    "Host",
    "HostRoute",
    "Network",
    "Pool",
    "Port",
    "PortArrived",
    "PortLeft",
    "Secret",
    "Segment",
    "Settings",
    "Subnet",
    "Vif",
]
