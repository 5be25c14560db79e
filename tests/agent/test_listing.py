"""The kernel cannot be made to interrupt a listing on cue, so here its replies are scripted."""

import pytest
from pyroute2 import netlink
from pyroute2.netlink.rtnl import RTM_GETLINK, RTM_NEWLINK
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

from quantum_agents.switch import SwitchUnavailable
from quantum_agents.switches import links

DONE = (netlink.NLMSG_DONE, 0, bytes(20))
INTERRUPTED = [(RTM_NEWLINK, 0, b"first"), (RTM_NEWLINK, netlink.NLM_F_DUMP_INTR, b"third"), DONE]


def test_an_interrupted_listing_is_taken_again(monkeypatch):
    whole = [b"first", b"second", b"third"]
    replies = [INTERRUPTED, [*((RTM_NEWLINK, 0, message) for message in whole), DONE]]
    monkeypatch.setattr(links, "_receive", lambda source: replies.pop(0))
    assert links.dump(RTM_GETLINK, ifinfmsg()) == whole


def test_a_listing_that_is_always_interrupted_is_no_listing(monkeypatch):
    monkeypatch.setattr(links, "_receive", lambda source: INTERRUPTED)
    with pytest.raises(SwitchUnavailable, match="too fast"):
        links.dump(RTM_GETLINK, ifinfmsg())
