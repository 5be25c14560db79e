"""The kernel cannot be made to interrupt a listing on cue, so here its replies are scripted."""

from itertools import cycle
from unittest.mock import MagicMock

import pytest
from pyroute2 import netlink
from pyroute2.netlink.rtnl import RTM_GETLINK, RTM_NEWLINK
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

from quantum_agents.netlink import HEADER
from quantum_agents.switch import SwitchUnavailable
from quantum_agents.switches import links


def message(body, flags=0, kind=RTM_NEWLINK):
    return HEADER.pack(HEADER.size + len(body), kind, flags, 0, 0) + body


DONE = message(bytes(4), kind=netlink.NLMSG_DONE)
INTERRUPTED = [message(b"first"), message(b"third", netlink.NLM_F_DUMP_INTR), DONE]


def script(monkeypatch, replies):
    line = MagicMock()
    line.__enter__.return_value.recv.side_effect = replies
    monkeypatch.setattr(links, "_netlink", lambda: line)


def test_an_interrupted_listing_is_taken_again(monkeypatch):
    whole = [message(b"first"), message(b"second"), message(b"third")]
    script(monkeypatch, [*INTERRUPTED, *whole, DONE])
    assert links.dump(RTM_GETLINK, ifinfmsg()) == whole


def test_a_listing_that_is_always_interrupted_is_no_listing(monkeypatch):
    script(monkeypatch, cycle(INTERRUPTED))
    with pytest.raises(SwitchUnavailable, match="too fast"):
        links.dump(RTM_GETLINK, ifinfmsg())
