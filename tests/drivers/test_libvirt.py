"""The libvirt driver, against a real libvirtd. tests/lab/test_libvirt.py sends the packets."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from signal import SIGCONT, SIGSTOP
from xml.etree import ElementTree

import libvirt
import msgspec
import pytest
from msgspec.structs import replace

from quantum.errors import PlugError, PlugUncertain
from quantum.lab.places import Place
from quantum.testing import DriverContract
from quantum.vif import load_driver
from tests.support.labs import PATIENCE
from tests.support.libvirt import Libvirtd
from tests.support.placed import placed
from tests.support.waiting import wait_for

new_vif = type("Vifs", (DriverContract,), {"name": "libvirt"})().new_vif

_PLUG = """
import sys, msgspec
from quantum.vif import Vif, load_driver
driver, vif = load_driver("libvirt"), msgspec.json.decode(sys.argv[2], type=Vif)
print("ready", flush=True)
sys.stdin.read()
print(getattr(driver, sys.argv[1])(vif, "vm"))
"""


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    """The one guest that boots. Other tests' guests are stopped or paused."""
    host = Place(tmp_path_factory.mktemp("libvirt") / "host", None)
    host.open()
    try:
        with Libvirtd(host) as libvirtd:
            guest = libvirtd.define("vm").start()
            guest.run("true")
            yield guest
    finally:
        host.close()


@pytest.fixture
def libvirtd(booted):
    yield booted.libvirtd
    booted.libvirtd.clear(keep=[booted])


@pytest.fixture
def vm(booted, libvirtd):
    yield booted
    for inactive, where in ((True, "--config"), (False, "--live")):
        for nic in booted.interfaces(inactive=inactive):
            xml = ElementTree.tostring(nic, encoding="unicode")
            booted.virsh("detach-device", "/dev/stdin", where, input=xml)
    wait_for(lambda: not booted.macs(), "the guest to give up its NICs")


@pytest.fixture
def driver_with(libvirtd):
    def load(**settings):
        return placed(load_driver("libvirt", **{"timeout": PATIENCE, **settings}), libvirtd.host)

    return load


@pytest.fixture
def driver(driver_with):
    return driver_with()


def links(libvirtd):
    found = json.loads(libvirtd.host.run("ip", "-j", "link").stdout)
    return {link["ifname"]: link for link in found}


def both(guest):
    """Its MACs now, and at its next start."""
    return guest.macs(), guest.macs(inactive=True)


def described(vif, **settings):
    return ElementTree.fromstring(load_driver("libvirt", **settings).describe(vif))


class Guest:
    def __init__(self, vm):
        self.name = vm.name
        self._vm = vm

    def macs(self):
        now, later = both(self._vm)
        assert sorted(now) == sorted(later)
        return now

    def add_nic(self, vif):
        xml = f"<interface type='ethernet'><mac address='{vif.mac_address}'/>"
        xml += "<model type='virtio'/></interface>"
        self._vm.virsh("attach-device", "/dev/stdin", "--live", "--config", input=xml)


class TestLibvirt(DriverContract):
    name = "libvirt"

    @pytest.fixture
    def guest(self, vm):
        return Guest(vm)

    @pytest.fixture
    def driver(self, driver_with):
        return driver_with()


def test_processes_may_race(vm, libvirtd):
    vif = new_vif()
    for verb, answer, macs in (("plug", "True", [vif.mac_address]), ("unplug", "None", [])):
        command = (sys.executable, "-c", _PLUG, verb, msgspec.json.encode(vif).decode())
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        racers = [libvirtd.host.popen(*command, **pipes) for _ in range(3)]
        assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 3
        with ThreadPoolExecutor(3) as pool:
            assert set(pool.map(lambda racer: racer.communicate()[0].strip(), racers)) == {answer}
        assert both(vm) == (macs, macs)
        assert (vif.device in links(libvirtd)) == bool(macs)


def test_a_nic_on_a_linux_bridge(vm, libvirtd, driver):
    vif = replace(new_vif(), vif_type="bridge", bridge="br1", mtu=1400)
    with pytest.raises(PlugError, match="br1"):
        driver.plug(vif, "vm")
    assert both(vm) == ([], [])
    assert vif.device not in links(libvirtd)

    libvirtd.host.ip("link add br1 type bridge")
    assert driver.plug(vif, "vm")
    tap = links(libvirtd)[vif.device]
    assert (tap["master"], tap["mtu"]) == ("br1", 1400)
    driver.unplug(vif, "vm")
    assert vif.device not in links(libvirtd)


def test_a_ready_made_tap_is_used_and_left(vm, libvirtd, driver_with):
    driver, vif = driver_with(interface="ready_tap"), new_vif()
    with pytest.raises(PlugError, match="dev doesn't exist"):
        driver.plug(vif, "vm")
    assert both(vm) == ([], [])

    libvirtd.host.ip(f"tuntap add {vif.device} mode tap", f"link set {vif.device} up")
    assert driver.plug(vif, "vm")
    assert "LOWER_UP" in links(libvirtd)[vif.device]["flags"]
    driver.unplug(vif, "vm")
    assert "LOWER_UP" not in links(libvirtd)[vif.device]["flags"]


@pytest.mark.parametrize("where", ["--live", "--config"])
def test_a_nic_that_is_half_there_is_completed(vm, driver, where):
    vif = new_vif()
    vm.virsh("attach-device", "/dev/stdin", where, input=driver.describe(vif))
    assert driver.plug(vif, "vm") is True
    assert both(vm) == ([vif.mac_address], [vif.mac_address])


def test_a_guest_that_does_not_let_go_is_reported(vm, libvirtd, driver, driver_with):
    vif = new_vif()
    driver.plug(vif, "vm")
    vm.configure(vif.mac_address)
    vm.virsh("suspend")
    try:
        with pytest.raises(PlugError, match="has not let go"):
            driver_with(timeout=3).unplug(vif, "vm")
        assert both(vm) == ([vif.mac_address], [])
    finally:
        vm.virsh("resume")
    driver.unplug(vif, "vm")
    assert vm.nics() == {}
    assert vif.device not in links(libvirtd)


def test_a_stopped_guest_gets_its_nic_when_it_starts(libvirtd, driver):
    guest, vif = libvirtd.define("<a> & 'b'"), new_vif()
    for instance in (guest.name, guest.uuid.upper()):
        assert driver.plug(vif, instance) is False
    assert vif.device not in links(libvirtd)
    guest.virsh("start", "--paused")
    assert guest.macs() == [vif.mac_address]
    assert "master" not in links(libvirtd)[vif.device]
    guest.stop()
    driver.unplug(vif, guest.uuid)
    assert guest.macs() == []


def test_a_transient_guest_may_be_plugged_and_unplugged_as_it_boots(libvirtd, driver):
    guest, vif = libvirtd.create("transient"), new_vif()
    assert driver.plug(vif, "transient") is True
    assert guest.macs() == [vif.mac_address]
    driver.unplug(vif, "transient")
    assert guest.macs() == []
    assert "transient" not in libvirtd.virsh("list", "--all", "--persistent", "--name")


def test_a_guest_that_goes_during_an_unplug_has_let_go(libvirtd, driver):
    vif = new_vif()
    guest = libvirtd.define("doomed", driver.describe(vif))
    guest.virsh("start", "--paused")
    with ThreadPoolExecutor(1) as pool:
        unplugging = pool.submit(driver.unplug, vif, "doomed")
        wait_for(lambda: not guest.macs(inactive=True), "the unplug to begin")
        guest.virsh("undefine")
        guest.stop()
        unplugging.result()
    assert vif.device not in links(libvirtd)


def test_a_saved_guest_is_refused_as_it_would_wake_unchanged(libvirtd, driver):
    old = new_vif()
    guest = libvirtd.define("saved", driver.describe(old))
    guest.virsh("start", "--paused")
    guest.virsh("managedsave")
    for call, vif in ((driver.plug, new_vif()), (driver.unplug, old)):
        with pytest.raises(PlugError, match="is saved"):
            call(vif, "saved")
    assert guest.macs() == [old.mac_address]


def test_a_port_is_in_one_guest_and_one_shape(libvirtd, driver):
    first, second, vif = libvirtd.define("first"), libvirtd.define("second"), new_vif()
    driver.plug(vif, "first")
    with pytest.raises(PlugError, match="'first' has that port"):
        driver.plug(vif, "second")
    driver.unplug(vif, "second")
    for changed in (replace(vif, mtu=1400), replace(vif, mac_address="fa:16:3e:00:00:01")):
        with pytest.raises(PlugError, match="Unplug it, and plug it again"):
            driver.plug(changed, "first")
    assert (first.macs(), second.macs()) == ([vif.mac_address], [])


def test_a_renamed_guest_still_loses_its_nic(libvirtd, driver):
    guest, vif = libvirtd.define("before"), new_vif()
    driver.plug(vif, "before")
    guest.virsh("domrename", "after")
    driver.unplug(vif, "before")
    assert guest.macs() == []


def test_a_connection_lost_during_the_attach_is_not_a_clean_failure(libvirtd, driver, monkeypatch):
    guest, vif = libvirtd.define("vm2"), new_vif()
    attach = libvirt.virDomain.attachDeviceFlags

    def lost(*arguments):
        raise libvirt.libvirtError("client socket is closed")

    def attach_and_lose(domain, *arguments):
        attach(domain, *arguments)
        monkeypatch.setattr(libvirt.virDomain, "XMLDesc", lost)
        lost()

    monkeypatch.setattr(libvirt.virDomain, "attachDeviceFlags", attach_and_lose)
    with pytest.raises(PlugUncertain, match="socket is closed"):
        driver.plug(vif, "vm2")
    assert guest.macs() == [vif.mac_address]


def test_a_name_that_is_another_guests_uuid_is_refused(libvirtd, driver):
    first = libvirtd.define("first")
    second = libvirtd.define(first.uuid)
    with pytest.raises(PlugError, match="one domain's name and another's UUID"):
        driver.plug(new_vif(), first.uuid)
    assert first.macs() == second.macs() == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mac_address": "01:00:5e:00:00:01"}, "unicast"),
        ({"mac_address": "'/><x a='"}, "unable to parse mac address"),
        ({"port_id": "a b"}, "not a port's id"),
        ({"vif_type": "vhostuser"}, "'vhostuser'.*bridge, ovs, tap"),
    ],
)
def test_a_bad_nic_is_refused(libvirtd, driver, fields, message):
    guest = libvirtd.define("guest")
    with pytest.raises(PlugError, match=message):
        driver.plug(replace(new_vif(), **fields), "guest")
    assert guest.macs() == []


def test_it_outlasts_libvirtd(libvirtd, driver, driver_with):
    guest, vif, hasty = libvirtd.define("guest"), new_vif(), driver_with(timeout=0.1)
    libvirtd.daemon.signal(SIGSTOP)
    try:
        with pytest.raises(PlugError, match=r"did not finish in 0\.1 s"):
            hasty.plug(vif, "guest")
    finally:
        libvirtd.daemon.signal(SIGCONT)
    libvirtd.daemon.stop()
    with pytest.raises(PlugError, match="Check that libvirtd runs at qemu:///system"):
        driver.unplug(vif, "guest")
    libvirtd.start()
    assert guest.macs() == [], "a plug that had timed out went on"
    driver.plug(vif, "guest")
    assert guest.macs() == [vif.mac_address]


def test_the_uri_is_used_and_a_silent_server_times_out(tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    with socket.socket(socket.AF_UNIX) as silent:
        silent.settimeout(PATIENCE)
        silent.bind(str(path))
        silent.listen()
        driver = load_driver("libvirt", uri=f"qemu+unix:///system?socket={path}", timeout=0.1)
        with pytest.raises(PlugError, match="did not finish"):
            driver.unplug(new_vif(), "vm")
        silent.accept()[0].close()


@pytest.mark.parametrize(
    ("setting", "vif_type", "bridge", "shape"),
    [
        ("auto", "ovs", "br0", "ovs"),
        ("auto", "tap", "br0", "tap"),
        ("auto", "bridge", "br0", "bridge"),
        ("auto", "unbound", "", "tap"),
        ("tap", "ovs", "br0", "tap"),
        ("bridge", "tap", "br0", "bridge"),
        ("bridge", "ovs", "br0", "ovs"),
        ("bridge", "ovs", "", "tap"),
        ("ready_tap", "ovs", "br0", "ready_tap"),
    ],
)
def test_the_binding_and_the_setting_choose_the_interface(setting, vif_type, bridge, shape):
    vif = replace(new_vif(), vif_type=vif_type, bridge=bridge)
    nic = described(vif, interface=setting)
    paths = {
        "bridge": "[@type='bridge']/source[@bridge='br0']",
        "port": f"virtualport[@type='openvswitch']/parameters[@interfaceid='{vif.port_id}']",
        "ethernet": "[@type='ethernet']",
        "unmanaged": "target[@managed='no']",
    }
    shapes = {
        "ovs": {"bridge", "port"},
        "bridge": {"bridge"},
        "tap": {"ethernet"},
        "ready_tap": {"ethernet", "unmanaged"},
    }
    assert {name for name, path in paths.items() if nic.find(path) is not None} == shapes[shape]
    assert nic.find("target").get("dev") == vif.device


@pytest.mark.parametrize(
    ("fields", "off"),
    [
        ({"details": {"datapath_type": "netdev"}}, True),
        ({"details": {"datapath_type": "system"}}, False),
        ({"bridge": ""}, True),
        ({}, False),
    ],
)
def test_offloads_are_off_where_the_datapath_may_be_the_userspace_one(fields, off):
    nic = described(replace(new_vif(), **fields))
    assert (nic.find("driver/host[@csum='off']") is not None) is off


def test_names_stay_text():
    name = '\'"/><x a="&'
    nic = described(replace(new_vif(), vif_type="bridge", bridge=name))
    assert nic.find("source").get("bridge") == name


@pytest.mark.parametrize(
    "settings", [{"timeout": 0}, {"timeout": float("nan")}, {"uri": "qemu+ssh://a:hush@b/system"}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))) as caught:
        load_driver("libvirt", **settings)
    assert "hush" not in str(caught.value)


def test_without_its_sdk_it_names_the_extra():
    code = "import sys, quantum.vif as v; sys.modules['libvirt'] = None; v.load_driver('libvirt')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert last.startswith("quantum.errors.LoadError")
    assert "pip install 'quantum-net[libvirt]'" in last
