"""Frozen records that the server, plugins, drivers and agents share. Nothing here does I/O.

Those in `__all__` are public, less the members that a record lists as `_internal`. The modules of
this package are not.
"""

from quantum.model.binding import Address, Binding, Host, HostBridge, Vif
from quantum.model.events import Change, Event, PortArrived, PortLeft, TargetReady
from quantum.model.resources import (
    AddressPair,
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
from quantum.model.security import SecurityGroup, SecurityGroupRule
from quantum.model.settings import Secret, Settings

__all__ = [
    "Address",
    "AddressPair",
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
    "SecurityGroup",
    "SecurityGroupRule",
    "Segment",
    "Settings",
    "Subnet",
    "TargetReady",
    "Vif",
]
