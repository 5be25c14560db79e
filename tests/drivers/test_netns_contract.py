"""The netns driver keeps the drivers' contract."""

import json

import pytest

from quantum.lab.places import Place
from quantum.testing import DriverContract
from quantum.vif import load_driver
from tests.support.placed import placed


class Namespace:
    name = "guest"

    def __init__(self, host):
        self.host = host

    def macs(self):
        links = json.loads(self.host.run("ip", "-n", self.name, "-j", "link").stdout)
        return [link["address"] for link in links if link["link_type"] == "ether"]

    def add_nic(self, vif):
        peer = f"name own0 address {vif.mac_address} netns {self.name}"
        self.host.ip(f"link add {vif.device} type veth peer {peer}")


class TestNetns(DriverContract):
    name = "netns"

    @pytest.fixture
    def guest(self, tmp_path):
        host = Place(tmp_path / "host", None)
        host.open()
        try:
            host.ip(f"netns add {Namespace.name}")
            yield Namespace(host)
        finally:
            host.close()

    @pytest.fixture
    def driver(self, guest):
        return placed(load_driver(self.name), guest.host)
