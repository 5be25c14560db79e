"""The runner of orders, with a driver that does as each test says."""

import queue
import threading

import pytest

from quantum.config import Config
from quantum.errors import PlugError, PlugUncertain
from quantum.model.hoststate import Order, Outcome, PortReport
from quantum.vif import Vif
from quantum_agents import orders
from quantum_agents.drivers import load_drivers
from tests.agent.samples import network

PATIENCE = 60


def order(id, action="plug", instance="vm", driver="test"):
    blank = dict.fromkeys(["network_id", "host", "mac_address", "vif_type", "bridge", "device"], "")
    vif = Vif(port_id=id, mtu=1500, segment=network().segment, driver=driver, **blank)
    return Order(id=id, action=action, instance=instance, vif=vif)


def status(id, ready):
    return {id: PortReport(port_id=id, binding_id="", wired=False, reason="Why.", ready=ready)}


class Rig:
    def __init__(self):
        self.calls, self.gates, self.errors = [], {}, {}
        self.began, self._outcomes = queue.SimpleQueue(), queue.SimpleQueue()
        self.drivers = {"test": self}
        self.want = orders.Runner(self.drivers, lambda _, told: self._outcomes.put(told)).want

    def plug(self, vif, instance):
        self.calls.append(vif.port_id)
        self.began.put(vif.port_id)
        if gate := self.gates.get(vif.port_id):
            gate.wait(PATIENCE)
        if errors := self.errors.get(vif.port_id):
            raise errors.pop()
        return True

    unplug = plug

    def describe(self, vif):
        if vif.port_id == "indescribable":
            raise PlugError("No words.")
        return "a NIC"

    def outcome(self):
        return self._outcomes.get(timeout=PATIENCE)


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(orders, "_GRACE_SECONDS", 0)
    rig = Rig()
    rig.want([])
    yield rig
    rig.want([])


def test_an_instances_orders_take_turns_and_hold_up_no_other(rig):
    gate = rig.gates["slow"] = threading.Event()
    rig.want([order("slow"), order("withdrawn")])
    assert rig.began.get(timeout=PATIENCE) == "slow"
    rig.want([order("undo", "unplug"), order("other", instance="vm2")])
    assert rig.outcome() == Outcome(order_id="other", live=True, description="a NIC")
    gate.set()
    assert [rig.outcome().order_id for _ in range(2)] == ["slow", "undo"]
    assert rig.calls == ["slow", "other", "undo"]


def test_an_order_that_is_still_listed_is_not_run_again(rig):
    rig.errors["b"] = [PlugError("No.")]
    for count in (1, 2, 3):
        rig.want([order(id) for id in "abc"[:count]])
        rig.outcome()
    assert rig.calls == ["a", "b", "c"]


def test_a_plug_waits_for_its_host_and_fails_with_the_ports_reason(rig):
    wanted = [order("a"), order("b"), order("c", "unplug", instance="vm2")]
    rig.want(wanted, status("b", True))
    assert (rig.outcome().order_id, rig.calls) == ("c", ["c"])
    rig.want(wanted, status("a", False) | status("b", True))
    assert rig.outcome() == Outcome(order_id="a", error="Why.")
    assert (rig.outcome().order_id, rig.calls) == ("b", ["c", "b"])


def test_a_passing_fault_of_the_host_fails_no_plug(rig, monkeypatch):
    monkeypatch.setattr(orders, "_GRACE_SECONDS", PATIENCE)
    wanted = [order("a"), order("b", "unplug", instance="vm2")]
    rig.want(wanted, status("a", False))
    assert rig.outcome().order_id == "b"
    rig.want(wanted, status("a", True))
    assert rig.outcome().live


@pytest.mark.parametrize(
    ("error", "words", "uncertain"),
    [
        (PlugError("No such guest."), "No such guest.", False),
        (PlugUncertain("No answer."), "No answer.", True),
        (KeyError("oops"), "KeyError: 'oops'", True),
        (PlugError(""), "PlugError", False),
        (PlugError("bad \udc80 name"), "bad ? name", False),
    ],
)
def test_a_failure_is_reported(rig, error, words, uncertain):
    rig.errors["a"] = [error]
    rig.want([order("a")])
    outcome = rig.outcome()
    assert (words in outcome.error, outcome.uncertain) == (True, uncertain)


def test_a_plug_that_an_earlier_agent_may_have_done_never_fails_cleanly():
    rig = Rig()
    rig.errors["a"] = [PlugError("libvirtd is away.")]
    rig.want([order("a")])
    assert rig.outcome().uncertain


def test_a_plug_stands_though_it_cannot_be_described(rig):
    rig.want([order("indescribable")])
    assert rig.outcome() == Outcome(order_id="indescribable", live=True)


def test_a_failed_unplug_is_tried_again_and_lets_later_orders_by(rig):
    gate = rig.gates["b"] = threading.Event()
    rig.errors["a"] = [PlugUncertain("Busy.")]
    rig.want([order("a", "unplug"), order("b")])
    assert rig.outcome() == Outcome(order_id="a", error="Busy.")
    gate.set()
    told = {outcome.order_id: outcome.error for outcome in (rig.outcome(), rig.outcome())}
    assert told == {"a": "", "b": ""}


def test_no_other_driver_is_run(rig):
    rig.want([order("a", driver="netns")])
    assert "does not run the VIF driver 'netns'" in rig.outcome().error


def test_without_its_sdk_a_driver_loads_and_its_plugs_name_the_extra(rig, monkeypatch):
    monkeypatch.setattr("quantum_vif_drivers.libvirt.libvirt", None)
    rig.drivers.update(load_drivers(Config(), "libvirt"))
    rig.want([order("a", driver="libvirt"), order("b", driver="noop")])
    assert "quantum-net[libvirt]" in rig.outcome().error
    assert not rig.outcome().error
