"""The noop driver."""

import msgspec
import pytest
from msgspec.structs import replace

from quantum.model import Address, HostRoute, Vif
from quantum.testing import DriverContract


class Bystander:
    """A guest that the driver has no way to reach."""

    name = "guest"

    def __init__(self):
        self._macs = []

    def macs(self):
        return list(self._macs)

    def add_nic(self, vif):
        self._macs.append(vif.mac_address)


class TestNoop(DriverContract):
    name = "noop"
    makes_nics = False

    @pytest.fixture
    def guest(self):
        return Bystander()

    def test_the_description_is_the_whole_nic(self, driver):
        address = Address(
            ip_address="10.0.0.5",
            prefix_length=24,
            gateway_ip="10.0.0.1",
            host_routes=(HostRoute(destination="10.5.0.0/16", nexthop="10.0.0.9"),),
            dns_nameservers=("10.0.0.2",),
        )
        vif = replace(self.new_vif(), addresses=(address,), details={"datapath_type": "netdev"})
        assert msgspec.json.decode(driver.describe(vif), type=Vif) == vif
