"""Routers and floating IPs, and the hosts that run them.

Locks are taken in this order: hosts, networks, the choice of network hosts, routers. Whoever puts a
router on a host or takes it off holds all of its networks. A router's own lock covers its status
and its floating IPs.
"""

from quantum.core.routing.follower import follow
from quantum.core.routing.hoststate import diversions, observe, on_host

__all__ = ["diversions", "follow", "observe", "on_host"]
