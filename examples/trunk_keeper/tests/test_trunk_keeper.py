import pytest
from quantum_trunk_keeper.switch import Switch

from quantum.testing import ListenerContract

SWITCH_PORTS = {"host1": "Ethernet1", "host2": "Ethernet2"}


def bind(sandbox, vlan, host):
    found = sandbox.api.list("network", {"provider:segmentation_id": vlan})
    network = (
        found[0] if found else sandbox.api.create("network", {"provider:segmentation_id": vlan})
    )
    port = sandbox.api.create("port", {"binding:host_id": host.name}, network_id=network["id"])
    host.sync()
    return port["id"]


def state(sandbox, port_id):
    port = sandbox.api.get("port", port_id)
    return f"{port['status']} {port['status_reason']}".strip()


class TestTrunkKeeper(ListenerContract):
    name = "trunk_keeper"

    @pytest.fixture
    def settings(self):
        self.switch = Switch()
        self.switch.connect()
        ports = ", ".join(f"{host}:{port}" for host, port in SWITCH_PORTS.items())
        yield f"url = http://127.0.0.1:{self.switch.port}\nswitch_ports = {ports}"
        self.switch.disconnect()

    def check_world(self, sandbox):
        vlans = {n["id"]: n["provider:segmentation_id"] for n in sandbox.api.list("network")}
        expected = {}
        for host, switch_port in SWITCH_PORTS.items():
            if ports := sandbox.api.list("port", {"binding:host_id": host}):
                expected[switch_port] = sorted({vlans[port["network_id"]] for port in ports})
        assert self.switch.trunks.show() == expected

    @pytest.mark.parametrize("lose_power", [False, True])
    def test_the_trunks_come_right_after_an_outage(self, sandbox, lose_power):
        host1, host2 = sandbox.host("host1"), sandbox.host("host2")
        staying, leaving = bind(sandbox, 10, host1), bind(sandbox, 20, host1)
        self.catch_up(sandbox)
        assert self.switch.trunks.show() == {"Ethernet1": [10, 20]}

        self.switch.disconnect(lose_power=lose_power)
        sandbox.api.delete("port", leaving)
        new = bind(sandbox, 30, host2)
        sandbox.wait_for(lambda: "is away" in state(sandbox, new), "the port to show the outage")
        assert state(sandbox, new).startswith("DOWN")
        assert state(sandbox, staying) == "ACTIVE"
        sandbox.restart()

        self.switch.connect()
        sandbox.wait_for(lambda: state(sandbox, new) == "ACTIVE", "the new port")
        assert self.switch.trunks.show() == {"Ethernet1": [10], "Ethernet2": [30]}

    def test_a_power_cut_is_mended_with_no_change_to_prompt_it(self, sandbox):
        bind(sandbox, 10, sandbox.host("host1"))
        self.catch_up(sandbox)
        self.switch.disconnect(lose_power=True)
        self.switch.connect()
        sandbox.wait_for(lambda: self.switch.trunks.show() == {"Ethernet1": [10]}, "the trunk")

    def test_a_vlan_stays_until_its_last_port_leaves(self, sandbox):
        host = sandbox.host("host1")
        for port, left in [(bind(sandbox, 10, host), [10]), (bind(sandbox, 10, host), [])]:
            sandbox.api.delete("port", port)
            self.catch_up(sandbox)
            assert self.switch.trunks.show().get("Ethernet1", []) == left

    def test_an_unknown_host_holds_up_its_own_ports_alone(self, sandbox):
        lost = bind(sandbox, 10, sandbox.host("host3"))
        found = bind(sandbox, 10, sandbox.host("host1"))
        self.catch_up(sandbox)
        assert state(sandbox, found) == "ACTIVE"
        assert "DOWN Held by the listener 'trunk_keeper': Host host3" in state(sandbox, lost)

        sandbox.config = sandbox.config.replace("host2:", "host3:")
        sandbox.restart()
        sandbox.api.request("PUT", "/listeners/trunk_keeper/resync", reply=object)
        sandbox.wait_for(lambda: state(sandbox, lost) == "ACTIVE", "the hold to end")
        assert self.switch.trunks.show() == {"Ethernet1": [10], "Ethernet2": [10]}
