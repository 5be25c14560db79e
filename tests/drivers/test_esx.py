"""The esx driver on VMware's simulator. Results are read back with the SDK, not the driver."""

import json
import logging
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import msgspec
import pytest
from msgspec.structs import replace
from pyVmomi import SoapStubAdapter, VmomiSupport, vim, vmodl

from quantum.errors import ConfigError, PlugError, PlugUncertain
from quantum.model import Segment, Vif
from quantum.vif import load_driver
from tests.support.esx import Vsphere, finish

NAME = "quantum-physnet1-100"
GROUP = (NAME, "vSwitch0", 100)
DISTRIBUTED = {"switches": {"physnet1": "DVS0"}}
both_switches = pytest.mark.parametrize("switch", ["vSwitch0", "DVS0"])


def new_vif(rig, vlan=100, **changes):
    port = uuid.uuid4()
    vif = Vif(
        port_id=str(port),
        network_id=str(uuid.UUID(int=vlan)),
        host=rig.hosts[0],
        mac_address="fa:16:3e:" + port.bytes[:3].hex(":"),
        mtu=1500,
        segment=Segment(network_type="vlan", physical_network="physnet1", segmentation_id=vlan),
        driver="esx",
        vif_type="tap",
        bridge="",
        device="",
    )
    return replace(vif, **changes)


@pytest.fixture
def esx_host():
    with Vsphere("esx") as rig:
        yield rig


@pytest.fixture
def vcenter():
    with Vsphere("vc") as rig:
        yield rig


@pytest.fixture
def load():
    with ExitStack() as stack:
        yield lambda rig, **changes: stack.enter_context(
            closing(load_driver("esx", **{**rig.settings, **changes}))
        )


class Requests:
    """Stands between drivers and the simulator, to do what the simulator never does by itself."""

    def __init__(self):
        self.sent = []
        self.hooks = {}
        self.rewritten = None, None

    def on(self, method, hook, nth=1):
        """Give the nth such request from now to `hook(send)`, which answers it."""
        self.hooks[method, self.sent.count(method) + nth] = hook

    def fail(self, method, error, nth=1, after_sending=False):
        def hook(send):
            if after_sending:
                send()
            raise error

        self.on(method, hook, nth)

    def before(self, method, action, nth=1):
        self.on(method, lambda send: (action(), send())[1], nth)

    def rewrite(self, path, change):
        """Pass a property through `change(object, value)` whenever it is read."""
        self.rewritten = path, change

    def answer(self, method, send):
        self.sent.append(method)
        reply = self.hooks.pop((method, self.sent.count(method)), lambda send: send())(send)
        path, change = self.rewritten
        for item in getattr(reply, "objects", ()) if method == "RetrievePropertiesEx" else ():
            for each in item.propSet:
                if each.name == path:
                    each.val = change(item.obj, each.val)
        return reply


@pytest.fixture
def requests(monkeypatch):
    requests, invoke = Requests(), SoapStubAdapter.InvokeMethod

    def intercepted(stub, target, info, *rest):
        if "timeout" not in stub.schemeArgs:  # The rig's own connection.
            return invoke(stub, target, info, *rest)
        return requests.answer(info.wsdlName, lambda: invoke(stub, target, info, *rest))

    monkeypatch.setattr(SoapStubAdapter, "InvokeMethod", intercepted)
    yield requests
    assert not requests.hooks, "the driver never sent a request that the test waited for"


def everywhere(rig):
    return [rig.groups(host) for host in rig.hosts]


# What it makes


def test_the_nic_has_the_ports_mac_and_id_and_vlan(esx_host, load):
    driver, guest = load(esx_host), esx_host.guests[0]
    hundred, ten = new_vif(esx_host, 100), new_vif(esx_host, 10)
    flat = new_vif(esx_host, segment=Segment(network_type="flat", physical_network="physnet1"))
    for vif in (hundred, ten, flat):
        driver.plug(vif, guest.name)
    card = guest.card(ten.mac_address)
    assert isinstance(card, vim.vm.device.VirtualVmxnet3)
    assert (card.externalId, card.addressType) == (ten.port_id, "manual")
    assert [guest.link(vif.mac_address)[0] for vif in (hundred, ten, flat)] == [100, 10, None]
    driver.unplug(ten, guest.name)
    assert esx_host.groups() == [GROUP, ("quantum-physnet1-flat", "vSwitch0", 0)]


def test_a_standard_group_covers_the_cluster_and_lasts_while_any_guest_is_on_it(vcenter, load):
    driver, guest, vif = load(vcenter), vcenter.guests[0], new_vif(vcenter)
    driver.plug(vif, guest.name)
    assert everywhere(vcenter) == [[GROUP]] * 3
    assert vcenter.groups("DC0_H0") == []

    source, target, _ = vcenter.hosts
    guest.move(target)
    assert vif.mac_address not in {nic.mac_address for nic in driver.nics(source)}
    assert vif.mac_address in {nic.mac_address for nic in driver.nics(target)}
    for late in (driver.plug, driver.unplug):
        with pytest.raises(PlugError, match=f"{target}.*{source}"):
            late(vif, guest.name)
    driver.release(source, vif.segment)
    assert everywhere(vcenter) == [[GROUP]] * 3
    assert guest.link(vif.mac_address) == (100, True)

    driver.unplug(replace(vif, host=target), guest.name)
    assert everywhere(vcenter) == [[]] * 3


def test_a_host_that_is_out_of_reach_is_passed_over_until_it_is_back(vcenter, load, requests):
    driver, segment = load(vcenter), new_vif(vcenter).segment
    away = vcenter.find(vim.HostSystem, vcenter.hosts[2])
    requests.rewrite(
        "runtime.connectionState", lambda host, state: "notResponding" if host == away else state
    )
    driver.prepare(vcenter.hosts[0], segment, 1500)
    assert everywhere(vcenter) == [[GROUP], [GROUP], []]
    with pytest.raises(PlugError, match=r"not connected.*DC0_C0_H2"):
        driver.nics(vcenter.hosts[2])
    requests.rewrite(None, None)
    driver.prepare(vcenter.hosts[0], segment, 1500)
    assert everywhere(vcenter) == [[GROUP]] * 3


@both_switches
def test_a_stopped_guest_gets_its_nic_and_keeps_its_group(vcenter, load, switch):
    driver = load(vcenter, switches={"physnet1": switch})
    guest, vif = vcenter.guests[0], new_vif(vcenter)
    guest.stop()
    assert driver.plug(vif, guest.name) is False
    assert guest.card(vif.mac_address).connectable.startConnected
    with pytest.raises(PlugError, match=f"in use by '{guest.name}'"):
        driver.release(vif.host, vif.segment)
    assert vcenter.groups() == [(NAME, switch, 100)]


def test_a_pulled_cable_stays_out(esx_host, load):
    driver, guest, vif = load(esx_host), esx_host.guests[0], new_vif(esx_host)
    driver.plug(vif, guest.name)
    (nic,) = (nic for nic in driver.nics(vif.host) if nic.mac_address == vif.mac_address)
    driver.connect(nic, False)
    assert driver.plug(vif, guest.name) is False
    cable = guest.card(vif.mac_address).connectable
    assert (cable.connected, cable.startConnected, cable.allowGuestControl) == (False,) * 3


def from_json(value):
    if not isinstance(value, dict):
        return value
    kind = VmomiSupport.GetWsdlType("urn:vim25", value.pop("_typeName"))
    return kind(**{name: from_json(item) for name, item in value.items()})


@both_switches
def test_vsphere_makes_the_described_nic(vcenter, load, switch):
    driver = load(vcenter, switches={"physnet1": switch})
    guest, vif = vcenter.guests[0], new_vif(vcenter)
    description = driver.describe(vif)
    driver.prepare(vif.host, vif.segment, vif.mtu)
    guest.change(from_json(json.loads(description)))
    assert guest.link(vif.mac_address)[0] == 100
    driver.unplug(vif, guest.name)
    assert vif.mac_address not in guest.macs()


def test_polling_takes_two_requests_and_tells_networks_apart(vcenter, load, requests):
    driver, host, guest = load(vcenter), vcenter.hosts[0], vcenter.guests[1]
    vcenter.add_switch(host, "other")
    vcenter.add_standard_group(host, "tagged", 7)
    vcenter.add_standard_group(host, "trunk", 4095)
    vcenter.add_standard_group(host, "apart", 7, "other")
    expected = {
        "tagged": ("physnet1", 7),
        "VM Network": ("physnet1", None),
        "trunk": (None, None),
        "apart": (None, 7),
    }
    macs = {group: f"02:00:00:00:00:0{n}" for n, group in enumerate(expected)}
    for group, mac in macs.items():
        guest.add_nic(mac, group)
    driver.nics(host)
    requests.sent.clear()
    nics = {nic.mac_address: nic for nic in driver.nics(host)}
    assert requests.sent == ["RetrievePropertiesEx"] * 2
    assert {g: (nics[m].physical_network, nics[m].vlan) for g, m in macs.items()} == expected
    assert nics[macs["tagged"]].instance == guest.uuid


def test_a_guest_is_found_by_either_uuid_or_a_name_that_only_it_has(esx_host, load):
    driver, (guest, twin) = load(esx_host), esx_host.guests
    finish(guest.vm.Rename_Task("<a&b>%2f\"é'"))
    for instance in (guest.uuid.upper(), guest.vm.config.uuid, "<a&b>/\"é'"):
        driver.plug(vif := new_vif(esx_host), instance)
        assert vif.mac_address in guest.macs()
    finish(twin.vm.ReconfigVM_Task(vim.vm.ConfigSpec(name=guest.vm.name)))
    with pytest.raises(PlugError, match=r"2 guests.*UUID"):
        driver.plug(new_vif(esx_host), "<a&b>/\"é'")


# What it refuses


def test_it_refuses_what_vsphere_or_the_switch_cannot_do(esx_host, load):
    driver, guest = load(esx_host), esx_host.guests[0]
    before = guest.macs()
    for vif, words in [
        (new_vif(esx_host, 4095), "1 to 4094"),
        (new_vif(esx_host, 0), "1 to 4094"),
        (new_vif(esx_host, mtu=9000), "MTU 1500.*9000"),
        (new_vif(esx_host, mac_address="00:50:56:80:00:01"), "MAC"),
        (new_vif(esx_host, mac_address="01:00:5e:00:00:01"), "MAC"),
        (new_vif(esx_host, host="localhost"), "no host named 'localhost'.*localhost.localdomain"),
    ]:
        for verb in (driver.describe, lambda vif: driver.plug(vif, guest.name)):
            with pytest.raises(PlugError, match=words):
                verb(vif)
    assert (guest.macs(), esx_host.groups()) == (before, [])


def test_every_hosts_switch_must_exist_and_carry_the_mtu(vcenter, load):
    driver, vif = load(vcenter, switches={"physnet1": "big"}), new_vif(vcenter)
    for host in vcenter.hosts[:2]:
        vcenter.add_switch(host, "big", 9000)
    with pytest.raises(PlugError, match="'DC0_C0_H2' has no switch 'big'"):
        driver.prepare(vif.host, vif.segment, 1500)
    vcenter.add_switch(vcenter.hosts[2], "big", 4000)
    with pytest.raises(PlugError, match=r"DC0_C0_H2.*4000.*9000"):
        driver.prepare(vif.host, vif.segment, 9000)
    with pytest.raises(PlugError, match=r"DVS0.*1500.*9000"):
        load(vcenter, **DISTRIBUTED).prepare(vif.host, vif.segment, 9000)
    assert everywhere(vcenter) == [[]] * 3
    driver.prepare(vif.host, vif.segment, 4000)
    assert everywhere(vcenter) == [[(NAME, "big", 100)]] * 3


def test_a_distributed_switch_carries_up_to_its_own_mtu(vcenter, load, requests):
    jumbo = vim.dvs.VmwareDistributedVirtualSwitch.ConfigInfo(maxMtu=9000)
    requests.rewrite("config", lambda *_: jumbo)
    load(vcenter, **DISTRIBUTED).prepare(vcenter.hosts[0], new_vif(vcenter).segment, 9000)
    assert vcenter.groups() == [(NAME, "DVS0", 100)]


def test_a_guest_gets_a_tenth_nic_and_no_eleventh(esx_host, load):
    driver, guest, tenth = load(esx_host), esx_host.guests[0], new_vif(esx_host)
    for n in range(9 - len(guest.macs())):
        guest.add_nic(f"02:00:00:00:00:0{n}")
    driver.plug(tenth, guest.name)
    with pytest.raises(PlugError, match="10 NICs"):
        driver.plug(new_vif(esx_host, 10), guest.name)
    assert driver.plug(tenth, guest.name)
    assert (len(guest.macs()), esx_host.groups()) == (10, [GROUP])


@pytest.mark.parametrize(
    ("wanted", "switch", "vlan"),
    [
        ("vSwitch0", "vSwitch0", 10),
        ("vSwitch0", "other", 100),
        ("vSwitch0", "DVS0", 100),
        ("DVS0", "DVS0", 10),
        ("DVS0", "vSwitch0", 100),
    ],
)
def test_an_old_group_that_differs_is_named_and_left(vcenter, load, wanted, switch, vlan):
    driver, vif = load(vcenter, switches={"physnet1": wanted}), new_vif(vcenter)
    if switch == "DVS0":
        vcenter.add_distributed_group(NAME, vlan)
    else:
        vcenter.add_switch(vcenter.hosts[2], "other")
        vcenter.add_standard_group(vcenter.hosts[2], NAME, vlan, switch)
    before = everywhere(vcenter)
    for verb in (driver.describe, lambda vif: driver.plug(vif, vcenter.guests[0].name)):
        with pytest.raises(PlugError, match=f"VLAN {vlan} on .*'{switch}'.*VLAN 100 on '{wanted}'"):
            verb(vif)
    driver.release(vif.host, vif.segment)
    assert everywhere(vcenter) == before


def test_an_operators_distributed_group_is_used_and_left(vcenter, load):
    driver, guest, vif = load(vcenter, **DISTRIBUTED), vcenter.guests[0], new_vif(vcenter)
    vcenter.add_distributed_group(NAME, 100)
    driver.plug(vif, guest.name)
    assert guest.link(vif.mac_address) == (100, True)
    driver.unplug(vif, guest.name)
    assert vcenter.groups() == [(NAME, "DVS0", 100)]


# Races


@both_switches
def test_two_guests_plugged_at_once_share_one_new_group(vcenter, load, requests, switch):
    """The second plug runs between the first one's look for the group and its making of it."""
    first, second = (load(vcenter, switches={"physnet1": switch}) for _ in range(2))
    guests, vifs = vcenter.guests, [new_vif(vcenter), new_vif(vcenter)]
    method = "AddPortGroup" if switch == "vSwitch0" else "AddDVPortgroup_Task"
    requests.before(method, lambda: second.plug(vifs[1], guests[1].name))
    first.plug(vifs[0], guests[0].name)
    assert everywhere(vcenter) == [[(NAME, switch, 100)]] * 3
    for guest, vif in zip(guests, vifs, strict=True):
        assert guest.link(vif.mac_address) == (100, True)


def test_another_process_plugging_the_same_port_makes_no_second_nic(
    esx_host, load, requests, tmp_path
):
    guest, vif, config = esx_host.guests[0], new_vif(esx_host), tmp_path / "esx.conf"
    config.write_text(esx_host.config)
    script = (
        "import sys, msgspec; from quantum.vif import Vif, load_driver;"
        "_, file, vif, vm = sys.argv;"
        "load_driver('esx', config=file).plug(msgspec.json.decode(vif, type=Vif), vm)"
    )
    command = [sys.executable, "-c", script, config, msgspec.json.encode(vif), guest.name]
    requests.before("ReconfigVM_Task", lambda: subprocess.run(command, check=True))
    assert load(esx_host).plug(vif, guest.name)
    assert guest.macs().count(vif.mac_address) == 1


@both_switches
def test_a_plug_remakes_a_group_released_under_it(vcenter, load, requests, switch):
    plugger, releaser = (load(vcenter, switches={"physnet1": switch}) for _ in range(2))
    guest, vif = vcenter.guests[0], new_vif(vcenter)

    def release_first(send):
        releaser.release(vif.host, vif.segment)
        assert vcenter.groups() == []
        if switch == "DVS0":  # vSphere checks a distributed group's key.
            raise vim.fault.InvalidDeviceSpec(deviceIndex=0)
        return send()

    requests.on("ReconfigVM_Task", release_first)
    plugger.plug(vif, guest.name)
    assert guest.link(vif.mac_address) == (100, True)
    assert everywhere(vcenter) == [[(NAME, switch, 100)]] * 3


def test_a_release_puts_back_a_group_plugged_under_it(vcenter, load, requests):
    driver, guest, vif = load(vcenter), vcenter.guests[0], new_vif(vcenter)
    driver.prepare(vif.host, vif.segment, 1500)
    requests.before("RemovePortGroup", lambda: load(vcenter).plug(vif, guest.name))
    with pytest.raises(PlugError, match="in use"):
        driver.release(vif.host, vif.segment)
    assert everywhere(vcenter) == [[GROUP]] * 3


def test_a_group_that_one_host_will_not_give_up_stays_on_all(vcenter, load, requests):
    driver, vif = load(vcenter), new_vif(vcenter)
    driver.prepare(vif.host, vif.segment, 1500)
    requests.fail("RemovePortGroup", vim.fault.ResourceInUse(), nth=3)
    driver.release(vif.host, vif.segment)
    assert everywhere(vcenter) == [[GROUP]] * 3


# Failures


@pytest.mark.parametrize(
    ("method", "nth", "error", "words"),
    [
        ("AddPortGroup", 2, vim.fault.HostConfigFault(msg="No room"), "DC0_C0_H2.*No room"),
        ("AddPortGroup", 1, ConnectionResetError("lost"), "lost"),
        ("ReconfigVM_Task", 1, vim.fault.NoPermission(privilegeId="A.B"), "privilege A.B"),
        ("ReconfigVM_Task", 1, ConnectionResetError("lost"), "lost"),
    ],
)
def test_a_failure_part_way_is_undone(vcenter, load, requests, method, nth, error, words):
    guest = vcenter.guests[0]
    before = guest.macs()
    vcenter.add_standard_group(vcenter.hosts[0], NAME, 100)
    requests.fail(method, error, nth, after_sending=isinstance(error, OSError))
    with pytest.raises(PlugError, match=words):
        load(vcenter).plug(new_vif(vcenter), guest.name)
    assert (guest.macs(), everywhere(vcenter)) == (before, [[GROUP], [], []])


def test_a_failed_task_gives_its_reason_and_is_undone(vcenter, load):
    guest = vcenter.guests[0]
    guest.stop()
    guest.vm.MarkAsTemplate()
    with pytest.raises(PlugError, match="NotSupported"):
        load(vcenter, **DISTRIBUTED).plug(new_vif(vcenter), guest.name)
    assert vcenter.groups() == []


def test_a_group_counts_only_once_it_is_read_back(esx_host, load, requests):
    for nth in range(1, 11):
        requests.fail("AddPortGroup", vim.fault.DuplicateName(name=NAME), nth)
    with pytest.raises(PlugError, match=r"did not appear.*DuplicateName"):
        load(esx_host).plug(new_vif(esx_host), esx_host.guests[0].name)


def test_a_nic_that_will_not_connect_is_taken_out_again(esx_host, load, requests):
    guest = esx_host.guests[0]
    before = guest.macs()

    def disconnected(_, devices):
        for device in devices:
            if getattr(device, "externalId", None):
                device.connectable.connected = False
        return devices

    requests.rewrite("config.hardware.device", disconnected)
    with pytest.raises(PlugError, match="does not show it") as raised:
        load(esx_host).plug(new_vif(esx_host), guest.name)
    assert not isinstance(raised.value, PlugUncertain)
    assert (guest.macs(), esx_host.groups()) == (before, [])


def test_a_task_that_never_ends_is_given_up(esx_host, load, requests):
    requests.rewrite("info.state", lambda *_: "running")
    guest = esx_host.guests[0]
    with pytest.raises(PlugUncertain, match=r"did not finish ReconfigVM_Task.*Undoing it failed"):
        load(esx_host, timeout=1.5).plug(new_vif(esx_host), guest.name)
    assert "CancelTask" in requests.sent


def test_a_task_that_is_lost_sight_of_is_not_a_clean_failure(esx_host, load, requests):
    def lost(*_):
        raise ConnectionResetError

    requests.rewrite("info.state", lost)
    with pytest.raises(PlugUncertain, match="ReconfigVM_Task had begun"):
        load(esx_host).plug(new_vif(esx_host), esx_host.guests[0].name)


def test_a_property_that_cannot_be_read_is_not_taken_for_empty(esx_host, load, requests):
    def denied(send):
        page = send()
        fault = vim.fault.NoPermission(privilegeId="System.Read")
        missing = vmodl.query.PropertyCollector.MissingProperty(path="config", fault=fault)
        page.objects[-1].missingSet = [missing]
        return page

    requests.on("RetrievePropertiesEx", denied, nth=2)
    with pytest.raises(PlugError, match=r"System\.Read"):
        load(esx_host).nics(esx_host.hosts[0])


def test_a_long_answer_is_read_to_its_last_page(esx_host, load, requests):
    driver, rest = load(esx_host), vmodl.query.PropertyCollector.RetrieveResult()
    whole = driver.nics(esx_host.hosts[0])

    def first_page(send):
        page = send()
        page.token, page.objects, rest.objects = "1", page.objects[:1], page.objects[1:]
        return page

    requests.on("RetrievePropertiesEx", first_page, nth=2)
    requests.on("ContinueRetrievePropertiesEx", lambda send: rest)
    assert driver.nics(esx_host.hosts[0]) == whole != []


# Sessions and settings


def test_it_outlives_its_session_and_the_server(esx_host, load, requests):
    driver, vif = load(esx_host), new_vif(esx_host)
    driver.nics(vif.host)
    esx_host.end_sessions()
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(driver.nics, [vif.host] * 3))
    assert len(esx_host.sessions()) == 1

    for method in ("AddPortGroup", "ReconfigVM_Task"):
        requests.before(method, esx_host.end_sessions)
    assert driver.plug(vif, esx_host.guests[0].name)
    assert esx_host.guests[0].link(vif.mac_address) == (100, True)

    esx_host.stop()
    esx_host.start(esx_host.port)
    assert driver.nics(vif.host)
    driver.close()
    assert esx_host.sessions() == []


def test_a_silent_server_times_out(esx_host, load):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        driver = load(esx_host, url=f"https://127.0.0.1:{silent.getsockname()[1]}", timeout=0.2)
        with pytest.raises(PlugError, match=r"did not answer in 0\.2 s"):
            driver.nics("any")
    driver = load(esx_host, timeout=1.5)
    driver.nics(esx_host.hosts[0])
    with esx_host.paused(), pytest.raises(PlugError, match=r"did not answer in 1\.5 s"):
        driver.nics("any")


def test_tls_is_verified_unless_told_otherwise(esx_host, load, tmp_path):
    host = esx_host.hosts[0]
    for changes, words in [
        ({"ca_certificate": None}, "not trusted.*ca_certificate"),
        ({"url": f"https://localhost:{esx_host.port}"}, "not trusted.*mismatch"),
        ({"ca_certificate": tmp_path / "none.pem"}, "none.pem"),
        ({"url": f"https://127.0.0.1:{esx_host.port}/wrong"}, "No vSphere answer.*404"),
    ]:
        with pytest.raises(PlugError, match=words):
            load(esx_host, **changes).nics(host)
    assert load(esx_host, ca_certificate=None, verify_tls=False).nics(host)


def test_a_wrong_password_is_reported_and_never_shown(esx_host, load, caplog):
    caplog.set_level(logging.DEBUG)
    driver = load(esx_host, password="<hunter2&")
    with pytest.raises(PlugError, match=r"InvalidLogin.*username and password") as caught:
        driver.nics(esx_host.hosts[0])
    shown = [caught.value, caught.value.__cause__, driver.settings, vars(driver), caplog.text]
    assert "hunter2" not in repr(shown)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ({"url": "http://127.0.0.1"}, "url must look like https"),
        ({"url": "https://me:hunter2@127.0.0.1"}, "no login"),
        ({"url": "https://127.0.0.1:port"}, "url must"),
        ({"switches": ""}, "at least one"),
        ({"switches": "a:vSwitch0, b:vSwitch0"}, "would mix"),
        ({"switches": "a/b:vSwitch0"}, "'a/b'"),
        ({"timeout": "0"}, "timeout must"),
        ({"verify_tls": "false", "ca_certificate": "ca.pem"}, "no effect"),
    ],
)
def test_bad_settings_are_refused(tmp_path, lines, words):
    good = {"url": "https://127.0.0.1", "username": "u", "password": "p", "switches": "a:b"}
    path = tmp_path / "esx.conf"
    path.write_text("[esx]\n" + "".join(f"{k} = {v}\n" for k, v in {**good, **lines}.items()))
    with pytest.raises(ConfigError, match=words) as caught:
        load_driver("esx", config=path)
    assert "hunter2" not in str(caught.value)


def test_without_its_sdk_it_names_the_extra():
    script = (
        "import sys; sys.modules['pyVmomi'] = None; from quantum.vif import load_driver;"
        "load_driver('esx', url='https://127.0.0.1', username='', password='', switches={'a': 'b'})"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "LoadError: The VIF driver 'esx' needs pyvmomi: pip install 'quantum-net[esx]'" in errors
