"""Interfaces that v1 plugs, with real frames."""

import uuid

import pytest

from tests.agent.devices import apart, joined, parted, reaches, wait_for_stray
from tests.support.v1 import Tenant, id_of

pytestmark = pytest.mark.wire


def test_an_interface_is_wired_to_its_own_projects_port_and_no_others(lab, tap, vnet):
    red, blue = (Tenant.member(lab.api, name) for name in ("red", "blue"))
    web, trap = red.network(), blue.network()
    host1, host2 = lab.hosts

    def start(host, id, name):
        """As Essex's Nova did: by iface-id on Open vSwitch, and otherwise by the tap's name."""
        if lab.switch == "ovs":
            return vnet(host, name, "br-int", iface_id=id)
        return tap(host, "tap" + id[:11])

    def boot(tenant, network, host, name):
        port, id = tenant.port(network), str(uuid.uuid4())
        assert tenant.plug(port, id).status == 204
        device = start(host, id, name)
        lab.wait_for_port(id_of(port), "ACTIVE")
        return port, id, device

    port, id, one = boot(red, web, host1, "vnet1")
    _, _, two = boot(red, web, host2, "vnet2")
    _, _, spy = boot(blue, trap, host1, "vnet3")
    assert red("GET", port).body["port"]["op-status"] == "UP"
    assert joined(one, two)
    assert reaches(one, two, to="02:00:00:00:99:98")  # Neither guest has its port's MAC.
    assert apart(spy, one, two)

    red.unplug(port)
    wait_for_stray(lab, host1, one.name)
    assert blue.plug(blue.port(trap), id).fault == (409, "AlreadyAttached")
    assert parted(one, two, spy)

    other = red.port(web)
    assert red.plug(other, id).status == 204
    lab.wait_for_port(id_of(other), "ACTIVE")
    assert joined(one, two)
    red("PUT", other, {"port": {"state": "DOWN"}})
    lab.wait_for_port(id_of(other), "DOWN")
    assert parted(one, two)
