"""A pytest plugin: labs for the tests that send real packets. docs/lab.md shows how to use it."""

import os
import signal
from contextlib import ExitStack
from functools import cache, partial
from itertools import count

import pytest

from quantum.errors import FlatNetworkInUse
from quantum.lab import kernel, processes
from quantum.lab.cloud import Lab
from tests.support.waiting import wait_for

PATIENCE = processes.PATIENCE

_LOG_MARKS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--switch", choices=kernel.SWITCHES, default="ovs", help="the labs' switch")
    parser.addoption(
        "--datapath",
        choices=kernel.DATAPATHS,
        help="Open vSwitch's datapath (default: the kernel's, if it has one)",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "wire: sends real packets through the --switch")
    config.addinivalue_line("markers", "vlans: a wire test that needs the switch to carry VLANs")
    config.addinivalue_line("markers", "smoke: one of the few wire tests for an emulated machine")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("smoke"):  # The first also pays for starting the lab.
            item.add_marker(pytest.mark.timeout(3 * PATIENCE))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        for lab, earlier in item.stash.get(_LOG_MARKS, []):
            for log in _logs(lab):
                lines = (
                    log.read_bytes()[earlier.get(log, 0) :].decode(errors="replace").splitlines()
                )
                if lines:
                    report.sections.append(
                        (f"{log.parent.name} {log.name}", "\n".join(lines[-40:]))
                    )
    return report


@pytest.fixture(scope="session")
def switch(request):
    return request.config.getoption("--switch")


@pytest.fixture(scope="session")
def lab_options(request, switch):
    """`Lab.up`'s keywords for the switch and datapath under test."""
    assert os.geteuid() == 0, "tests that use a lab need root"
    return {"switch": switch, "datapath": request.config.getoption("--datapath")}


@pytest.fixture(scope="session")
def shared_lab(tmp_path_factory, lab_options):
    with Lab.up(tmp_path_factory.mktemp("lab"), **lab_options) as lab:
        lab.allow()
        yield lab


@pytest.fixture
def lab(request, shared_lab):
    """A lab of two hosts, all running and empty. Undo what you change behind its back."""
    _report_logs(request, shared_lab)
    yield shared_lab
    _empty(shared_lab)


@pytest.fixture(scope="session")
def shared_labs(request, tmp_path_factory):
    """Gives the lab of three hosts for a switch, which starts when it is first asked for."""
    with ExitStack() as labs:

        @cache
        def on(switch):
            datapath = request.config.getoption("--datapath") if switch == "ovs" else None
            options = {"hosts": 3, "network_hosts": ["host2", "host3"], "datapath": datapath}
            folder = tmp_path_factory.mktemp(switch)
            lab = labs.enter_context(Lab.up(folder, switch=switch, **options))
            lab.allow()
            return lab

        yield on


@pytest.fixture(params=kernel.SWITCHES)
def each_lab(request, shared_labs):
    """Like `lab`, once for each switch. host2 and host3 are network hosts, and host1 is not."""
    lab = shared_labs(request.param)
    _report_logs(request, lab)
    yield lab
    _empty(lab)


@pytest.fixture
def new_lab(request, tmp_path, lab_options):
    """Starts labs of this test's own. It takes `Lab.up`'s keywords."""
    numbers = count(1)
    with ExitStack() as labs:

        def start(**options):
            folder = tmp_path / f"lab{next(numbers)}"
            usual = {} if options.get("switch") == "linuxbridge" else lab_options
            lab = labs.enter_context(Lab.up(folder, **{**usual, **options}))
            _report_logs(request, lab)
            lab.allow()
            return lab

        yield start


def _logs(lab):
    return sorted(lab.folder.glob("places/*/*.log"))


def _report_logs(request, lab):
    """If the test fails, show what the lab logs from now on."""
    sizes = {log: log.stat().st_size for log in _logs(lab)}
    request.node.stash.setdefault(_LOG_MARKS, []).append((lab, sizes))


def _empty(lab):
    for machine in (lab.server, *lab.hosts):
        for part in machine.parts:
            part.signal(signal.SIGCONT)
        machine.start()
    for guest in lab.guests:
        guest.remove()
    lab.outside.stop()
    api = lab.api
    _delete_all(api, "webhook", "vif", "floatingip")
    for router in api.list("router"):
        api.update("router", router["id"], routes=[])
        for port in api.list("port", device_id=router["id"]):
            if port["device_owner"] != "network:router_gateway":
                path = f"/routers/{router['id']}/remove_router_interface"
                api.request("PUT", path, {"port_id": port["id"]}, reply=dict)
        api.delete("router", router["id"])
    for port in api.list("port"):
        if not port["device_owner"].startswith("network:"):
            api.delete("port", port["id"])
    flat = api.list("network", **{"provider:network_type": "flat"})
    _delete_all(api, "network", "subnetpool", "cluster")
    for group in api.list("security_group"):
        if (group["name"], group["project_id"]) != ("default", "admin"):
            api.delete("security_group", group["id"])
    for network in flat:
        wait_for(partial(is_free, api, network), "the hosts to let go of a flat network")


def is_free(api, flat):
    """The next test may want the same physical network."""
    segment = {key: flat[key] for key in ("provider:network_type", "provider:physical_network")}
    try:
        api.delete("network", api.create("network", segment)["id"])
    except FlatNetworkInUse:
        return False
    return True


def _delete_all(api, *kinds):
    for kind in kinds:
        for resource in api.list(kind):
            api.delete(kind, resource["id"])
