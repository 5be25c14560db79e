"""python-quantumclient 0.1.1, unchanged, against the v1 API."""

import json
import re
import subprocess
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.servers import Cloud

HERE = Path(__file__).parent
pytestmark = pytest.mark.parametrize("version", ["1.0", "1.1"])


def output(*command):
    return subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True
    ).stdout


@pytest.fixture(scope="module")
def programs():
    return Path(output(HERE.parents[1] / "scripts/get-quantumclient.sh").strip(), "bin")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Cloud(tmp_path_factory.mktemp("v1")) as cloud:
        yield cloud


def test_all_17_commands(programs, server, tmp_path, version):
    ran, interface = set(), str(uuid.uuid4())
    options = ["-H", "127.0.0.1", "-p", urlsplit(server.api.url).port, "-f", tmp_path / "log"]
    options += ["-t", server.token("blue"), "--version", version]

    def run(command, *arguments, fails=False):
        """It ends with status 0 whatever happens, so only its words tell."""
        ran.add(command)
        said = output(programs / "quantum", *options, command, "blue", *arguments)
        assert said.strip(), "it crashed"
        assert ("Command failed" in said) == fails, said
        return said

    def made(said):
        return re.search(r"with ID: (\S+)", said)[1]

    net = made(run("create_net", "web"))
    run("update_net", net, "name=db")
    assert net in run("list_nets")
    assert f"Network db with ID: {net}" in run("list_nets_detail")
    assert "Name: db" in run("show_net", net)
    port = made(run("create_port", net))
    assert port in run("list_ports", net)
    assert "State: DOWN" in run("list_ports_detail", net)
    run("update_port", net, port, "state=ACTIVE")
    assert "state: active" in run("show_port", net, port).lower()
    run("plug_iface", net, port, interface)
    assert f"interface: {interface}" in run("show_iface", net, port)
    assert f"interface: {interface}" in run("show_port_detail", net, port)
    assert f"interface: {interface}" in run("show_net_detail", net)
    code = {"1.0": 421, "1.1": 409}[version]
    assert f"error code: {code}" in run("delete_net", net, fails=True)
    run("unplug_iface", net, port)
    run("delete_port", net, port)
    assert server.api.list("port", network_id=net) == []
    run("delete_net", net)
    assert server.api.list("network", id=net) == []
    assert len(ran) == 17


@pytest.mark.parametrize("data_format", ["json", "xml"])
def test_the_library(programs, server, version, data_format):
    tenant, interface = f"{data_format}{version}", str(uuid.uuid4())
    arguments = urlsplit(server.api.url).port, server.token(tenant), tenant, version, data_format
    told = output(programs / "python", HERE / "v1_library.py", *arguments, interface)
    # The client takes the root's xmlns for one more field.
    result = json.loads(told, object_pairs_hook=lambda kv: {k: v for k, v in kv if k != "xmlns"})

    new = version == "1.1"
    up, down = ({"op-status": status} if new else {} for status in ("UP", "DOWN"))
    net_id, port_id = {"id": result["net"]}, {"id": result["port"]}
    net, port = {**net_id, "name": "a<&>b", **up}, {**port_id, "state": "ACTIVE", **down}
    plugged = {"attachment": {"id": interface}}
    assert result["seen"] == {
        "list_networks": {"networks": [net_id]},
        "list_networks_details": {"networks": [net]},
        "show_network": {"network": net},
        "show_network_details": {"network": {**net, "ports": [port | plugged]}},
        "list_ports": {"ports": [port_id]},
        "list_ports_details": {"ports": [port]},
        "show_port": {"port": port},
        "show_port_details": {"port": port | plugged},
        "show_port_attachment": plugged,
        "detached": {"attachment": {}},
        "deleted": {"networks": []},
        **({"filtered": [{"ports": [port_id]}, {"networks": []}]} if new else {}),
    }
    assert result["faults"] == [
        "NetworkNotFoundClient",
        "NetworkInUseClient",
        "PortNotFoundClient",
        "StateInvalidClient",
        "PortInUseClient",
        "AlreadyAttachedClient",
        "QuantumClientException" if new else "Unauthorized",
    ]
