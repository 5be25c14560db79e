"""`flat_dhcp` over eth0, through which each agent reaches the server."""

import json
import signal

import pytest

from quantum.lab import kernel
from quantum.lab.probes import ping, tcp
from tests.support.waiting import wait_for


def holder(host):
    """The devices that have the host's own address."""
    links = json.loads(host.run("ip", "-j", "address", "show", "to", host.address).stdout)
    return [link["ifname"] for link in links if "ifname" in link]


@pytest.mark.parametrize("on", kernel.SWITCHES)
def test_guests_work_over_the_interface_that_the_agent_uses(new_lab, on):
    lab = new_lab(switch=on, plugin="flat_dhcp", public=True)
    first, second = lab.hosts
    (network,) = lab.api.list("network", shared=True)

    # The agent is killed while it waits, in vain, for the server to answer through the bridge.
    rule = "chain in { type filter hook input priority 0; iifname br100 drop; }"
    first.run("nft", "-f", "-", input=f"table ip cut {{ {rule}; }}")
    guest = lab.guest(network, first, wait=False)
    wait_for(lambda: holder(first) == ["br100"], "the takeover")
    first.agent.stop(signal.SIGKILL)
    wait_for(lambda: holder(first) == ["eth0"], "the watchdog")
    assert ping(lab.server, first.address)
    first.run("nft", "delete table ip cut")
    first.agent.start()

    other = lab.guest(network, second)
    lab.wait_for_port(guest.port_id, "ACTIVE")
    guest.eth0.wait(30)
    assert guest.eth0.lease()["ip"] == guest.address
    assert holder(first) == holder(second) == ["br100"]
    assert tcp(guest, other, other.address)
    for each in (guest, other):
        assert tcp(each, lab.outside, lab.outside.beyond)

    other.remove()
    wait_for(lambda: not second.run("ip", "netns").stdout, "the network to leave")
    assert holder(second) == ["br100"]

    lab.server.daemon.stop()
    first.reboot()
    guest.start(wait=False)
    guest.eth0.wait(30)
    assert tcp(guest, lab.outside, lab.outside.beyond)
    assert holder(first) == ["br100"]
    assert ping(lab.server, first.address)
