"""Frozen records that the server, plugins, drivers and agents share. Nothing here does I/O."""

from quantum.model.binding import Address, Binding, Host, HostBridge, Vif
from quantum.model.events import Change, Event, PortArrived, PortLeft
from quantum.model.resources import (
    DhcpOption,
    FixedIp,
    HostRoute,
    Network,
    Pool,
    Port,
    Segment,
    Subnet,
)
from quantum.model.routing import FloatingIp, Router
from quantum.model.settings import Secret, Settings

__all__ = [
    "Address",
    "Binding",
    "Change",
    "DhcpOption",
    "Event",
    "FixedIp",
    "FloatingIp",
    "Host",
    "HostBridge",
    "HostRoute",
    "Network",
    "Pool",
    "Port",
    "PortArrived",
    "PortLeft",
    "Router",
    "Secret",
    "Segment",
    "Settings",
    "Subnet",
    "Vif",
]
