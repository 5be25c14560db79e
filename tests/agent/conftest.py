from contextlib import ExitStack, closing

import pytest

from tests.agent.devices import Nic, Tap, attach


@pytest.fixture
def undo(lab):
    """Callbacks to run after the test, before the shared lab is emptied."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture(autouse=True)
def _forging(request, monkeypatch):
    """Frames that are made by hand have no port's addresses, so their networks go unfiltered."""
    if {"tap", "nic"} & set(request.fixturenames):
        monkeypatch.setattr(request.getfixturevalue("lab"), "filters", False)


@pytest.fixture
def tap(undo):
    def make(host, name, mac=None):
        made = undo.enter_context(closing(Tap(host, name)))
        if mac:
            host.ip(f"link set {name} address {mac}")
        return made

    return make


@pytest.fixture
def vnet(lab, tap, undo):
    """Makes a tap as libvirt does, on a bridge."""

    def make(host, name, bridge, mac=None, iface_id=None):
        if lab.switch == "ovs":
            undo.callback(host.run, "ovs-vsctl", "--if-exists", "del-port", name)
        made = tap(host, name, mac)
        attach(lab, host, name, bridge, iface_id)
        return made

    return make


@pytest.fixture
def nic(undo):
    return lambda *where: undo.enter_context(closing(Nic(*where)))


@pytest.fixture
def host(lab):
    return lab.hosts[0]


@pytest.fixture
def red(lab):
    return lab.network("10.0.0.0/24")


@pytest.fixture
def near(lab, red, host):
    """A guest on `red`, on the host under test."""
    return lab.guest(red, host)


@pytest.fixture
def far(lab, red):
    """A guest on `red`, across the trunk."""
    return lab.guest(red, lab.hosts[1])


def pytest_configure(config):
    config.addinivalue_line("markers", "ovs: concerns Open vSwitch alone")
    config.addinivalue_line("markers", "stock_kernel: needs VLAN devices or bonds")


def pytest_collection_modifyitems(config, items):
    """Each of these belongs to another of the Makefile's test stages."""
    if config.getoption("--switch") != "ovs":
        elsewhere = [item for item in items if item.get_closest_marker("ovs")]
    elif config.getoption("--datapath") != "system":
        elsewhere = [item for item in items if item.get_closest_marker("stock_kernel")]
    else:
        return
    config.hook.pytest_deselected(items=elsewhere)
    items[:] = [item for item in items if item not in elsewhere]
