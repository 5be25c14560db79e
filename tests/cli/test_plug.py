"""`quantum plug`, `unplug` and `port xml`, with a pretend host."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

from tests.support.servers import Cloud, environment, quantum
from tests.support.waiting import wait_for


@pytest.fixture
def cloud(tmp_path):
    with Cloud(tmp_path) as cloud:
        yield cloud


@pytest.fixture
def run(cloud):
    """Runs the command as a compute node, while the host does all that it is told."""
    host = cloud.host("host1")
    made = quantum(
        "token", "create", "--role", "compute", "--host", "host1", "--state-dir", cloud.folder
    )
    env = {"QUANTUM_URL": cloud.api.url, "QUANTUM_TOKEN": made.stdout.strip()}

    def run(line):
        with ThreadPoolExecutor() as pool:
            command = pool.submit(quantum, *line.split(), **env)
            wait_for(lambda: host.sync() or command.done(), line, seconds=120)
        return command.result()

    return run


def test_nics_are_plugged_and_unplugged_by_name(cloud, run):
    cloud.network("10.0.0.0/24", name="red"), cloud.network("10.1.0.0/24", name="blue")
    assert "Did you mean 'red'" in run("plug vm --host host1 --network redd").stderr
    cloud.api.list("security_group", project_id="other")
    groups = [cloud.api.create("security_group", name="web")["id"]]
    line = "plug vm --host host1 --network red --network blue --security-group web"
    groups += [cloud.api.list("security_group", name="default", project_id="admin")[0]["id"]]
    _, *rows = run(f"{line} --security-group default").stdout.splitlines()
    assert [vif["security_groups"] for vif in cloud.api.list("vif")] == [groups] * 2
    assert [row.split()[-1] for row in rows] == ["10.0.0.2", "10.1.0.2"]
    cloud.port(cloud.network(), name="spare")
    vif = json.loads(run("plug vm --host host1 --port spare --json").stdout)["vif"]

    assert "Several VIFs match" in run("unplug vm").stderr
    assert run(f"unplug {vif['id']}").returncode == 0
    assert [row.split()[-1] for row in run("vifs").stdout.splitlines()[1:]] == ["PLUGGED"] * 2
    assert run("unplug vm --all").returncode == 0
    assert [port["name"] for port in cloud.api.list("port")] == ["spare"]


def test_a_private_key_is_never_sent(cloud, tmp_path):
    file = tmp_path / "id_ed25519"
    file.write_text("-----BEGIN OPENSSH PRIVATE KEY-----\nb3BlbnNzaA==\n")
    plug = ("plug", "vm", "--host", "host1", "--ssh-key", file, "--state-dir", cloud.folder)
    assert "holds a private key" in quantum(*plug).stderr
    file.write_text("# None yet\n")
    assert "holds no key" in quantum(*plug).stderr


def test_a_ports_xml_needs_no_libvirt_and_warns_if_nobody_would_wire_it(cloud):
    network = cloud.network()
    port = cloud.port(network, name="web")
    code = "import sys; sys.modules['libvirt'] = None; import quantum.__main__"
    command = [sys.executable, "-c", code, "port", "xml", "web", "--state-dir", cloud.folder]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    nic = ElementTree.fromstring(done.stdout)
    assert nic.find("mac").get("address") == port["mac_address"]
    assert nic.find("target").get("dev") == f"tap{port['id'][:11]}"
    assert "not adoptable" in done.stderr
    cloud.api.update("network", network["id"], adoptable=True)
    assert quantum(*command[3:]).stderr == ""


def test_a_port_shows_why_it_is_down(cloud):
    cloud.port(cloud.network("10.0.0.0/24"), "compute1", name="web")
    shown = quantum("port", "show", "web", "--state-dir", cloud.folder).stdout
    assert "10.0.0.2" in shown
    assert "No agent has registered host 'compute1'" in shown
    (default,) = cloud.api.list("security_group")
    assert f"port_security_enabled true security_groups {default['id']}" in " ".join(shown.split())
    assert shown.split()[-3:] == ["dhcp_state", "never", "dhcp_asked_at"]
