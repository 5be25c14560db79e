"""Routers and floating IPs, and the hosts that run them.

Locks are taken in this order: hosts, networks, the choice of network hosts, routers. Whoever puts a
router on a host or takes it off holds all of its networks. A router's own lock covers its status
and its floating IPs.
"""

from typing import Any

from quantum.core.resource import Resource
from quantum.core.routing.floating import FLOATING_IPS
from quantum.core.routing.follower import follow
from quantum.core.routing.hoststate import diversions, observe, on_host
from quantum.core.routing.routers import ROUTERS

__all__ = ["RESOURCES", "diversions", "follow", "observe", "on_host"]

RESOURCES: tuple[Resource[Any], ...] = (ROUTERS, FLOATING_IPS)
