import pytest

from quantum.testing import RemoteDriverContract
from tests.support.esx import Vsphere


class OnTheSimulator(RemoteDriverContract):
    name = "esx"

    @pytest.fixture
    def rig(self):
        with Vsphere(self.model, self.switch) as rig:
            self.host = rig.hosts[0]
            yield rig

    @pytest.fixture
    def settings(self, rig):
        return rig.settings

    @pytest.fixture
    def guest(self, rig):
        return rig.guests[0]


class TestLoneHost(OnTheSimulator):
    model, switch = "esx", "vSwitch0"


class TestCluster(OnTheSimulator):
    model, switch = "vc", "vSwitch0"


class TestDistributedSwitch(OnTheSimulator):
    model, switch = "vc", "DVS0"
