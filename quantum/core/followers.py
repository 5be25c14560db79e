"""Runs the rules that follow from a change, in the change's own transaction.

So ports and subnets need know nothing of the services that are built on them, and a bulk is
followed once. A follower may change more, which is followed in turn, or refuse the request.
"""

from quantum.core import dhcp, routing
from quantum.core.access import SERVER
from quantum.core.context import Context
from quantum.core.security import follower as security

_FOLLOWERS = (dhcp.follow, routing.follow, security.follow)


def run(ctx: Context) -> None:
    server = ctx.acting_as(SERVER)
    while facts := tuple(ctx.facts):
        ctx.facts.clear()
        for follow in _FOLLOWERS:
            follow(server, facts)
