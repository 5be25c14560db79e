"""The xenapi driver, through the real SDK, against the fake pool."""

import json
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from msgspec.structs import replace

from quantum.config import Config
from quantum.errors import ConfigError, LoadError, PlugError, PlugUncertain
from quantum.testing import RemoteDriverContract
from quantum.vif import Nic, load_driver
from quantum_vif_drivers.xenapi import XenApiDriver
from tests.support.waiting import wait_for
from tests.support.xen import XenPool
from tests.support.xen_wire import LOGIN, PASSWORD
from tests.support.xen_xapi import SLOTS

OURS = "quantum-physnet1-100"


class TestContract(RemoteDriverContract):
    name = "xenapi"
    host = "xen1"

    @pytest.fixture
    def settings(self, xen):
        return xen.settings()

    @pytest.fixture
    def guest(self, xen):
        return xen.add_guest("web")


def new_vif(vlan=100, physical="physnet1", **changes):
    vif = TestContract().new_vif(vlan=vlan)
    return replace(vif, segment=replace(vif.segment, physical_network=physical), **changes)


def everywhere(vlan=100, device="eth1"):
    return [("xen1", device, vlan), ("xen2", device, vlan)]


@pytest.fixture
def new_driver(xen):
    """Each shares nothing with the others, as if it were in a process of its own."""
    with ExitStack() as exits:
        yield lambda **changes: exits.enter_context(
            closing(load_driver("xenapi", **xen.settings(**changes)))
        )


@pytest.fixture
def driver(new_driver):
    return new_driver()


@pytest.fixture
def web(xen):
    return xen.add_guest("web")


@pytest.fixture
def vif():
    return new_vif()


def assert_untouched(xen, guest):
    assert (guest.macs(), xen.networks(), xen.record["other_config"]) == ([], [], {})


class TestNetworks:
    def test_each_vlan_is_made_on_its_device_on_every_host(self, xen, driver, web):
        vifs = [new_vif(100), new_vif(10), new_vif(100, "physnet2")]
        for vif in vifs:
            driver.plug(vif, "web")
        assert [web.link(vif.mac_address)[0] for vif in vifs] == [100, 10, 100]
        rest = [(OURS, everywhere()), ("quantum-physnet2-100", everywhere(100, "bond0"))]
        assert xen.networks() == [("quantum-physnet1-10", everywhere(10)), *rest]
        driver.unplug(vifs[1], "web")
        assert xen.networks() == rest

    def test_a_bond_may_have_another_name_on_another_host(self, xen, driver):
        (bond,) = xen.xapi.where("PIF", host=xen.hosts["xen2"], device="bond0")
        xen.xapi.tables["PIF"][bond]["device"] = "bond1"
        driver.prepare("xen2", new_vif(7, "physnet2").segment, 1500)
        assert xen.networks()[0][1] == [("xen1", "bond0", 7), ("xen2", "bond1", 7)]

    def test_an_sriov_twin_of_the_device_is_not_the_trunk(self, xen, driver, vif):
        xen.xapi.add_pif(xen.hosts["xen1"], "eth1", xen.add_network("SR-IOV"), physical=False)
        driver.prepare("xen1", vif.segment, 1500)
        assert xen.networks() == [(OURS, everywhere())]

    @pytest.mark.parametrize(
        ("device", "reason"), [("eth2", "part of bond0"), ("eth9", "no device eth9, only bond0")]
    )
    def test_a_device_that_cannot_carry_vlans(self, xen, new_driver, web, vif, device, reason):
        with pytest.raises(PlugError, match=reason):
            new_driver(devices={"physnet1": device}).plug(vif, "web")
        assert_untouched(xen, web)

    @pytest.mark.parametrize("vlan", [0, 4095])
    def test_a_vlan_id_out_of_range(self, driver, web, vlan):
        with pytest.raises(PlugError, match="1 to 4094"):
            driver.plug(new_vif(vlan), "web")

    @pytest.mark.parametrize("hosts", [["xen1"], ["xen2"], ["xen1", "xen2"]])
    def test_an_operators_network_is_completed_used_and_kept(self, xen, driver, web, vif, hosts):
        xen.add_network("Lab", 100, hosts=hosts)
        driver.plug(vif, "web")
        assert web.link(vif.mac_address) == (100, True)
        with pytest.raises(PlugError, match="in use by 'web'"):
            driver.release("xen1", vif.segment)
        driver.unplug(vif, "web")
        driver.release("xen1", vif.segment)
        assert xen.networks() == [("Lab", everywhere())]

    def test_our_name_alone_does_not_make_a_network_ours(self, xen, driver, web, vif):
        xen.add_network(OURS)
        xen.add_network(OURS, 100)
        xen.add_network(OURS, 10)
        before = xen.networks()
        driver.plug(vif, "web")
        assert web.link(vif.mac_address) == (100, True)
        driver.unplug(vif, "web")
        assert xen.networks() == before

    @pytest.mark.parametrize(
        ("vlan", "device", "has"),
        [(10, "eth1", "VLAN 10 on eth1"), (100, "bond0", "VLAN 100 on bond0"), (None, "", "no")],
    )
    def test_a_namesake_elsewhere_is_refused(self, xen, driver, web, vif, vlan, device, has):
        xen.add_network(OURS, vlan, device)
        before = xen.networks()
        with pytest.raises(PlugError, match=f"has {has}.*, not VLAN 100 on eth1"):
            driver.plug(vif, "web")
        assert (xen.networks(), web.macs()) == (before, [])

    def test_a_vlan_split_between_networks_is_refused(self, xen, driver, web, vif):
        xen.add_network("left", 100, hosts=["xen1"])
        xen.add_network("right", 100, hosts=["xen2"])
        with pytest.raises(PlugError, match=r"split(?=.*left)(?=.*right)"):
            driver.plug(vif, "web")

    @pytest.mark.parametrize(
        "use",
        [
            {"management": True},
            {"ip_configuration_mode": "Static"},
            {"ipv6_configuration_mode": "Autoconf"},
        ],
    )
    def test_the_hosts_own_vlan_is_neither_joined_nor_removed(self, xen, driver, web, vif, use):
        driver.prepare("xen1", vif.segment, 1500)
        xen.xapi.tables["PIF"][xen.xapi.where("PIF", VLAN="100")[1]].update(use)
        with pytest.raises(PlugError, match="management or storage"):
            driver.plug(vif, "web")
        driver.release("xen1", vif.segment)
        assert (xen.networks(), web.macs()) == ([(OURS, everywhere())], [])

    def test_a_host_that_was_offline_gets_the_vlan_later(self, xen, driver, vif):
        xen.xapi.offline.add(xen.hosts["xen2"])
        with pytest.raises(PlugError, match="HOST_OFFLINE"):
            driver.prepare("xen2", vif.segment, 1500)
        assert xen.networks() == []
        driver.prepare("xen1", vif.segment, 1500)
        assert xen.networks() == [(OURS, everywhere()[:1])]
        xen.xapi.offline.clear()
        xen.wire.fail("VLAN.create", "CANNOT_CONTACT_HOST", xen.hosts["xen2"])
        driver.prepare("xen1", vif.segment, 1500)
        driver.prepare("xen1", vif.segment, 1500)
        assert xen.networks() == [(OURS, everywhere())]

    def test_a_network_that_cannot_go_fails_the_release_alone(self, xen, driver, web, vif):
        driver.plug(vif, "web")
        xen.xapi.offline.add(xen.hosts["xen2"])
        driver.unplug(vif, "web")
        assert web.macs() == []
        with pytest.raises(PlugError, match="HOST_OFFLINE"):
            driver.release("xen1", vif.segment)
        xen.xapi.offline.clear()
        driver.release("xen1", vif.segment)
        assert_untouched(xen, web)

    @pytest.mark.parametrize(
        "user", [{"host": "xen2"}, {"state": "Halted", "is_a_snapshot": True}], ids=str
    )
    def test_a_network_stays_for_other_hosts_and_snapshots(self, xen, driver, vif, user):
        driver.prepare("xen1", vif.segment, 1500)
        other = xen.add_guest("other", **user)
        other.add_mac(vif.mac_address, 100)
        driver.release("xen1", vif.segment)
        assert (xen.networks(), other.macs()) == ([(OURS, everywhere())], [vif.mac_address])

    def test_a_halted_guest_holds_its_vlan_on_every_host(self, xen, driver, vif):
        xen.add_guest("cold", state="Halted")
        driver.plug(vif, "cold")
        with pytest.raises(PlugError, match="in use by 'cold'"):
            driver.release("xen2", vif.segment)

    def test_the_mtu_is_applied_or_refused(self, xen, driver, web):
        with pytest.raises(PlugError, match="MTU 1500, below 9000"):
            driver.plug(new_vif(mtu=9000), "web")
        small, jumbo = (new_vif(100, "physnet2", mtu=mtu) for mtu in (1400, 9000))
        driver.plug(small, "web")
        with pytest.raises(PlugError, match="MTU 1400, below 9000"):
            driver.plug(jumbo, "web")
        driver.unplug(small, "web")
        driver.prepare("xen1", small.segment, 1400)
        driver.plug(jumbo, "web")  # No guest is on the network, so it is made again.
        driver.plug(small, "web")
        assert [nic["other_config"]["mtu"] for nic in web.nics()] == ["9000", "1400"]
        assert xen.xapi.tables["network"][web.nics()[0]["network"]]["MTU"] == "9000"
        driver.plug(replace(small, mtu=1300), "web")
        assert web.nics()[1]["other_config"]["mtu"] == "1300"

    def test_a_description_is_enough_to_make_the_nic(self, xen, driver, web, vif):
        assert json.loads(driver.describe(vif))["network"]["uuid"] is None
        assert xen.networks() == []
        driver.prepare("xen1", vif.segment, vif.mtu)
        described = json.loads(driver.describe(vif))
        network = xen.xapi.call("network.get_by_uuid", described["network"]["uuid"])
        place = {"VM": web.ref, "network": network, "device": "0"}
        xen.xapi.call("VIF.plug", xen.xapi.call("VIF.create", described["VIF"] | place))
        assert web.link(vif.mac_address) == (100, True)
        driver.unplug(vif, "web")
        assert_untouched(xen, web)


class TestGuests:
    def test_names(self, xen, driver):
        guest = xen.add_guest(name := 'a" or "<b>&é')
        xen.add_guest(name, state="Halted", is_a_snapshot=True, is_a_template=True)
        host = xen.xapi.tables["host"][xen.hosts["xen1"]]["uuid"]
        for host_name, instance in [("xen1", name), ("xen1.test", guest.uuid), (host, name)]:
            assert driver.plug(new_vif(host=host_name), instance)
        assert len(guest.macs()) == 3
        with pytest.raises(PlugError, match=r"no host 'xen'\. It has 'xen1', 'xen2'"):
            driver.nics("xen")

    def test_an_ambiguous_name(self, xen, driver, web, vif):
        twin = xen.add_guest("web")
        for call in (driver.plug, driver.unplug):
            with pytest.raises(PlugError, match=f"2 guests(?=.*{web.uuid})(?=.*{twin.uuid})"):
                call(vif, "web")
        assert driver.plug(vif, twin.uuid)

    @pytest.mark.parametrize(
        ("name", "kind"), [("Debian", "template"), ("dom0 of xen1", "control domain")]
    )
    def test_what_is_not_a_guest(self, xen, driver, vif, name, kind):
        with pytest.raises(PlugError, match=f"is a {kind}, not a guest"):
            driver.plug(vif, name)
        assert xen.xapi.tables["VIF"] == {}

    def test_a_guest_that_has_moved(self, xen, driver, web, vif):
        driver.plug(vif, "web")
        web.move("xen2")
        for call in (driver.plug, driver.unplug):
            with pytest.raises(PlugError, match="on the host 'xen2', not 'xen1'"):
                call(vif, "web")
        assert web.link(vif.mac_address) == (100, True)
        assert [len(driver.nics(host)) for host in ("xen1", "xen2")] == [0, 1]

    def test_a_halted_guest_gets_its_nic_when_it_starts(self, xen, driver, vif):
        guest = xen.add_guest("cold", "xen2", "Halted")
        assert driver.plug(vif, "cold") is False
        assert [nic.live for nic in driver.nics("xen1")] == [False]
        guest.set_state("Running")
        assert guest.link(vif.mac_address) == (100, True)
        guest.set_state("Halted")
        driver.unplug(vif, "cold")
        assert_untouched(xen, guest)

    @pytest.mark.parametrize("state", ["Paused", "Suspended"])
    def test_a_frozen_guest_is_left_as_it_is(self, xen, driver, web, vif, state):
        driver.plug(vif, "web")
        web.set_state(state)
        assert driver.plug(vif, "web") is False
        for call, port in [(driver.plug, new_vif(10)), (driver.unplug, vif)]:
            with pytest.raises(PlugError, match=f"is {state.lower()}"):
                call(port, "web")
        assert (web.macs(), xen.vlans()) == ([vif.mac_address], [100])

    def test_a_guest_without_pv_drivers(self, xen, driver, vif):
        guest = xen.add_guest("bare", pv_drivers=False)
        with pytest.raises(PlugError, match=r"VM_MISSING_PV_DRIVERS.*guest tools"):
            driver.plug(vif, "bare")
        assert_untouched(xen, guest)
        guest.set_state("Halted")
        driver.plug(vif, "bare")
        guest.set_state("Running")
        with pytest.raises(PlugError, match="VM_MISSING_PV_DRIVERS"):
            driver.unplug(vif, "bare")
        assert guest.link(vif.mac_address) == (100, True)

    def test_a_full_guest(self, xen, driver, web, vif):
        for slot in range(SLOTS):
            web.add_mac(f"02:00:00:00:00:0{slot}")
        with pytest.raises(PlugError, match="no free slot"):
            driver.plug(vif, "web")
        assert xen.networks() == []

    def test_a_destroyed_guests_network_goes(self, xen, driver, web, vif):
        driver.plug(vif, "web")
        web.destroy()
        driver.unplug(vif, "web")
        assert xen.networks() == []

    def test_a_port_goes_in_one_guest(self, xen, driver, web, vif):
        other = xen.add_guest("other")
        driver.plug(vif, "web")
        with pytest.raises(PlugError, match="'web' already has the MAC"):
            driver.plug(vif, "other")
        driver.unplug(vif, "other")
        assert (web.macs(), other.macs()) == ([vif.mac_address], [])

    def test_hand_made_and_cloned_nics_stay(self, xen, driver, web, vif):
        driver.prepare("xen1", vif.segment, 1500)
        web.add_mac(vif.mac_address.upper(), 100)
        web.add_mac("02:00:00:00:00:01", 100, other_config={"quantum-port-id": vif.port_id})
        with pytest.raises(PlugError, match="not made for this port"):
            driver.plug(vif, "web")
        driver.unplug(vif, "web")
        assert web.macs() == [vif.mac_address, "02:00:00:00:00:01"]

    def test_a_nic_can_go_after_its_device_has_left_the_settings(self, xen, new_driver, web, vif):
        new_driver().plug(vif, "web")
        new_driver(devices={"other": "bond0"}).unplug(vif, "web")
        assert_untouched(xen, web)

    def test_nics_are_listed_in_five_calls(self, xen, driver, web):
        places = [
            (xen.management, None, None),
            (xen.add_network("private"), None, None),
            (xen.add_network("elsewhere", 5, "eth0"), None, 5),
            (xen.add_network("bonded", 10, "bond0"), "physnet2", 10),
            (xen.xapi.where("network", name_label="Network 1")[0], "physnet1", None),
        ]
        expected = []
        for number, (network, physical, vlan) in enumerate(places):
            mac = f"0a:00:00:00:00:0{number}"
            device = web.add_mac(mac.upper(), network=network)["uuid"]
            shared = {"instance": web.uuid, "live": True, "mac_address": mac}
            expected.append(Nic(device=device, physical_network=physical, vlan=vlan, **shared))
        xen.add_guest("image", state="Halted", is_a_template=True).add_mac("02:00:00:00:00:09")
        assert driver.nics("xen1") == expected
        assert len(xen.wire.calls) == 1 + 5

    def test_a_pulled_cable_outlasts_a_restart_and_keeps_its_lock(self, driver, web, vif):
        driver.plug(vif, "web")
        web.nics()[0]["locking_mode"] = "locked"
        (nic,) = driver.nics("xen1")
        driver.connect(nic, False)
        driver.connect(nic, False)
        web.set_state("Halted")
        web.set_state("Running")
        assert driver.plug(vif, "web") is False
        assert web.link(vif.mac_address) == (100, False)
        driver.connect(nic, True)
        assert web.nics()[0]["locking_mode"] == "locked"
        web.destroy()
        driver.connect(nic, False)
        with pytest.raises(PlugError, match="UUID_INVALID"):
            driver.connect(nic, True)

    def test_a_network_that_is_disabled_by_default(self, xen, driver, web, vif):
        xen.xapi.tables["network"][xen.add_network("Lab", 100)]["default_locking_mode"] = "disabled"
        assert driver.plug(vif, "web") is False
        driver.connect(driver.nics("xen1")[0], True)
        assert driver.nics("xen1")[0].live


class TestFailuresAndRaces:
    @pytest.mark.parametrize(
        ("method", "skip"),
        [("network.create", 0), ("VLAN.create", 1), ("VIF.create", 0), ("VIF.plug", 0)],
    )
    def test_a_failed_step_is_undone(self, xen, driver, web, vif, method, skip):
        xen.wire.fail(method, "INTERNAL_ERROR", "out of luck", skip=skip)
        with pytest.raises(PlugError, match=f"{method} with INTERNAL_ERROR.*out of luck"):
            driver.plug(vif, "web")
        assert_untouched(xen, web)

    @pytest.mark.parametrize(
        "method",
        ["pool.add_to_other_config", "network.create", "VLAN.create", "VIF.create", "VIF.plug"],
    )
    def test_a_step_whose_answer_is_lost_is_undone(self, xen, driver, web, vif, method):
        xen.wire.lose_answer(method)
        with pytest.raises(PlugError, match=f"no answer to {method}"):
            driver.plug(vif, "web")
        assert xen.wire.calls.count(method) == 1
        assert_untouched(xen, web)

    def test_a_failure_takes_only_its_own_vlans_off_an_operators_network(self, xen, driver, vif):
        xen.add_network("Lab", 100, hosts=["xen2"])
        xen.add_guest("bare", pv_drivers=False)
        with pytest.raises(PlugError):
            driver.plug(vif, "bare")
        assert xen.networks() == [("Lab", everywhere()[1:])]

    def test_an_operator_makes_the_vlan_first(self, xen, driver, web, vif):
        xen.wire.before("VLAN.create", lambda: xen.add_network("Lab", 100))
        assert driver.plug(vif, "web")
        assert xen.networks() == [("Lab", everywhere())]

    def test_an_operator_takes_the_slot_first(self, xen, driver, web, vif):
        xen.wire.before("VIF.create", lambda: web.add_mac("02:00:00:00:00:01"))
        assert driver.plug(vif, "web")
        assert web.macs() == ["02:00:00:00:00:01", vif.mac_address]

    def test_an_operator_joins_a_network_as_it_goes(self, xen, driver, vif):
        cold = xen.add_guest("cold", state="Halted")
        driver.prepare("xen1", vif.segment, 1500)
        xen.wire.before("VLAN.destroy", lambda: cold.add_mac(vif.mac_address, 100))
        driver.release("xen1", vif.segment)
        assert (cold.macs(), xen.networks()) == ([vif.mac_address], [(OURS, everywhere())])

    def test_a_guest_stops_or_starts_meanwhile(self, xen, driver, web, vif):
        xen.wire.before("VIF.plug", lambda: web.set_state("Halted"))
        assert driver.plug(vif, "web") is False
        xen.wire.before("VIF.destroy", lambda: web.set_state("Running"))
        driver.unplug(vif, "web")
        assert web.macs() == []
        web.set_state("Halted")
        xen.wire.before("VIF.create", lambda: web.set_state("Running"))
        assert driver.plug(vif, "web") is True
        assert web.link(vif.mac_address) == (100, True)

    def test_a_busy_guest_is_waited_for_but_not_for_ever(self, xen, new_driver, web, vif):
        xen.wire.fail("VIF.plug", "OTHER_OPERATION_IN_PROGRESS", times=2)
        assert new_driver().plug(vif, "web")
        xen.wire.fail("VIF.unplug", "OTHER_OPERATION_IN_PROGRESS", times=1000)
        with pytest.raises(PlugError, match="OTHER_OPERATION_IN_PROGRESS"):
            new_driver(timeout=2).unplug(vif, "web")

    def test_separate_callers_make_one_network_and_one_nic(self, xen, new_driver, web, vif):
        other, second = xen.add_guest("other", "xen2"), new_vif(host="xen2")
        calls = [(new_driver(), *call) for call in [(vif, "web"), (second, "other")] * 2]
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(lambda call: XenApiDriver.plug(*call), calls))
            assert xen.networks() == [(OURS, everywhere())]
            assert (web.macs(), other.macs()) == ([vif.mac_address], [second.mac_address])
            list(threads.map(lambda call: XenApiDriver.unplug(*call), calls))
        assert_untouched(xen, web)

    @pytest.mark.parametrize("moment", ["VLAN.destroy", "network.destroy"])
    def test_a_plug_waits_for_another_callers_release(self, xen, new_driver, vif, moment):
        """Else the halted guest's NIC would be destroyed with the network, and nobody told."""
        cold, plugger, plugs = xen.add_guest("cold", state="Halted"), new_driver(), []
        tried = threading.Event()

        def plug_meanwhile():
            xen.wire.after("pool.remove_from_other_config", tried.set)
            plugs.append(threads.submit(plugger.plug, vif, "cold"))
            wait_for(tried.is_set, "the plug to end or to stand back")

        plugger.prepare("xen1", vif.segment, 1500)
        with ThreadPoolExecutor(1) as threads:
            xen.wire.before(moment, plug_meanwhile)
            new_driver().release("xen1", vif.segment)
        assert plugs[0].result() is False
        assert (cold.macs(), xen.networks()) == ([vif.mac_address], [(OURS, everywhere())])

    def test_a_dead_callers_lock_lapses_and_its_work_is_finished(self, xen, new_driver, web, vif):
        xen.wire.after("VIF.create", lambda: xen.wire.down.add("127.0.0.1"))
        with pytest.raises(PlugError):
            new_driver().plug(vif, "web")
        xen.wire.down.clear()
        with pytest.raises(PlugError, match="another caller was changing VLAN 100"):
            new_driver(timeout=1.5).plug(vif, "web")
        assert new_driver().plug(new_vif(10), "web")
        xen.xapi.clock_offset = 60
        assert new_driver().plug(vif, "web")
        assert (web.link(vif.mac_address), xen.record["other_config"]) == ((100, True), {})

    def test_a_caller_does_not_wait_for_its_own_leftover_lock(self, xen, driver, web, vif):
        xen.wire.fail("pool.remove_from_other_config", "INTERNAL_ERROR")
        assert driver.plug(vif, "web")
        assert xen.record["other_config"]
        driver.unplug(vif, "web")
        assert_untouched(xen, web)


class TestSessions:
    def test_one_login_serves_until_it_is_closed(self, xen, driver, web, vif):
        assert xen.wire.calls == []
        driver.plug(vif, "web")
        driver.nics("xen1")
        assert len(xen.wire.sessions) == 1
        driver.close()
        assert not xen.wire.sessions

    def test_closing_during_a_call_logs_out_after_it(self, xen, driver, web, vif):
        xen.wire.before("VIF.create", driver.close)
        assert driver.plug(vif, "web")
        assert not xen.wire.sessions

    def test_a_session_lapses_half_way(self, xen, driver, web, vif):
        xen.wire.before("VIF.create", xen.wire.sessions.clear)
        assert driver.plug(vif, "web")
        assert (web.macs(), xen.wire.calls.count(LOGIN)) == ([vif.mac_address], 2)

    def test_it_follows_the_master(self, xen, new_driver, web, vif):
        driver = new_driver(url=xen.url("xen2"))
        xen.wire.before("VIF.create", lambda: xen.elect("xen2"))
        assert driver.plug(vif, "web")
        assert web.link(vif.mac_address) == (100, True)

    def test_it_asks_its_own_url_again_when_the_master_dies(self, xen, new_driver):
        driver = new_driver(url=xen.url("xen2"))
        driver.nics("xen1")
        xen.wire.down.add("127.0.0.1")
        xen.elect("xen2")
        with pytest.raises(PlugError, match=r"127\.0\.0\.1"):
            driver.nics("xen1")
        assert driver.nics("xen1") == []

    def test_endless_redirects_end(self, xen, driver):
        xen.wire.fail(LOGIN, "HOST_IS_SLAVE", "127.0.0.2", times=1000)
        with pytest.raises(PlugError, match="do not agree on a master"):
            driver.nics("xen1")

    def test_a_redirect_keeps_plain_http(self):
        with XenPool(tls=False) as xen:
            settings = xen.settings(url=xen.url("xen2"))
            with closing(load_driver("xenapi", **settings)) as driver:
                assert driver.nics("xen1") == []

    def test_the_masters_certificate_is_checked_too(self):
        with XenPool(certified=["127.0.0.2"]) as xen:
            driver = load_driver("xenapi", **xen.settings(url=xen.url("xen2")))
            with pytest.raises(PlugError, match=r"127\.0\.0\.1.*not trusted"):
                driver.nics("xen1")
            assert xen.wire.calls == [LOGIN]

    def test_tls_is_verified_unless_told_not_to(self, xen, new_driver, tmp_path):
        with pytest.raises(PlugError, match=r"not trusted.*ca_certificate"):
            new_driver(ca_certificate=None).nics("xen1")
        with pytest.raises(PlugError, match="not a readable PEM file"):
            new_driver(ca_certificate=tmp_path / "missing").nics("xen1")
        with pytest.raises(PlugError, match="Check url"):
            new_driver(ca_certificate=None, url=xen.url().replace("https", "http")).nics("xen1")
        assert xen.wire.calls == []
        assert new_driver(ca_certificate=None, verify_tls=False).nics("xen1") == []

    def test_silence_times_out(self, xen, new_driver, web, vif):
        driver = new_driver(timeout=0.3)
        xen.wire.silent = True
        for call in (lambda: driver.nics("xen1"), lambda: driver.plug(vif, "web")):
            with pytest.raises(PlugError, match=r"within the timeout of 0\.3 s"):
                call()

    def test_a_plug_that_times_out_is_undone(self, xen, new_driver, web, vif):
        undoing = threading.Event()
        xen.wire.after("VIF.plug", lambda: undoing.wait(30))
        xen.wire.before("VIF.unplug", undoing.set)
        with pytest.raises(PlugError, match=r"did not answer VIF\.plug"):
            new_driver(timeout=2).plug(vif, "web")
        assert_untouched(xen, web)

    def test_only_a_plug_that_cannot_be_undone_is_uncertain(self, xen, driver, web, vif):
        xen.wire.fail("VIF.plug", "INTERNAL_ERROR", "why", times=2)
        with pytest.raises(PlugError, match="why") as raised:
            driver.plug(vif, "web")
        assert not isinstance(raised.value, PlugUncertain)
        xen.wire.fail("VIF.destroy", "INTERNAL_ERROR", "stuck")
        with pytest.raises(PlugUncertain, match=r"why.*Undoing it failed"):
            driver.plug(vif, "web")
        assert web.macs() == [vif.mac_address]
        driver.unplug(vif, "web")
        assert_untouched(xen, web)

    def test_a_failed_read_raises(self, xen, driver):
        xen.wire.fail("VIF.get_all_records", "RBAC_PERMISSION_DENIED")
        with pytest.raises(PlugError, match="pool-operator"):
            driver.nics("xen1")

    @pytest.mark.parametrize("answer", ["text", {"no": "status"}, {"Status": "Success"}])
    def test_a_server_that_is_not_xapi(self, xen, driver, answer):
        xen.wire.answer = lambda *request: answer
        with pytest.raises(PlugError, match="as xapi would"):
            driver.nics("xen1")

    def test_a_password_is_never_shown(self, new_driver, caplog):
        caplog.set_level("DEBUG")
        driver = new_driver(password=(wrong := uuid.uuid4().hex))
        with pytest.raises(PlugError, match=r"AUTHENTICATION_FAILED.*Check username") as raised:
            driver.nics("xen1")
        assert wrong not in f"{raised.value!r} {driver.settings!r} {vars(driver)} {caplog.text}"


class TestSettings:
    def test_a_config_file(self, xen, web, vif, tmp_path):
        (tmp_path / "agent.conf").write_text(xen.config())
        with closing(load_driver("xenapi", config=tmp_path / "agent.conf")) as driver:
            assert driver.uplinks() == {"physnet1": "eth1", "physnet2": "bond0"}
            assert driver.plug(vif, "web")

    @pytest.mark.parametrize(
        ("change", "reason"),
        [
            ({"url": "pool.test"}, "url must be"),
            ({"url": "https://pool.test:x"}, "url must be"),
            ({"url": "https://root:s3cret@pool.test"}, "url must be"),
            ({"url": "http://pool.test"}, "ca_certificate is only used"),
            ({"verify_tls": False}, "ca_certificate is only used"),
            ({"timeout": 0}, "timeout must be"),
            ({"devices": {}}, "at least one"),
            ({"devices": {"a": "eth1", "b": "eth1"}}, "a different NIC"),
        ],
    )
    def test_bad_settings(self, xen, change, reason):
        with pytest.raises(ConfigError, match=reason) as raised:
            Config(xen.config(**change)).section("xenapi", XenApiDriver.Settings)
        assert PASSWORD[:6] not in str(raised.value)

    def test_a_missing_sdk_names_the_extra(self, new_driver, monkeypatch):
        monkeypatch.setitem(sys.modules, "XenAPI", None)
        for module in [name for name in sys.modules if "drivers.xenapi" in name]:
            monkeypatch.delitem(sys.modules, module)
        with pytest.raises(LoadError, match=r"pip install 'quantum-net\[xenapi\]'"):
            new_driver()
