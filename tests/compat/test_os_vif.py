"""The real os-vif plugs a port from Quantum's binding, and a stand-in for Nova hears of it."""

import json
import uuid
from contextlib import closing
from pathlib import Path

from quantum.lab.probes import ping
from tests.agent.devices import Tap
from tests.support.nova_api import NovaApi, settings
from tests.support.python_tools import installed

HERE = Path(__file__).parent
PORT = 8774  # On the loopback of the lab's server.


def test_os_vif_plugs_a_port_and_nova_hears_of_its_whole_life(new_lab):
    python = installed("os-vif") / "python"
    config = {"server": {"listeners": "nova"}, "nova": settings(f"http://127.0.0.1:{PORT}")}
    lab = new_lab(switch="ovs", server_config=config)
    host, network = lab.hosts[0], lab.network("10.0.0.0/24")
    peer = lab.guest(network, lab.hosts[1])
    port = lab.port(network, host, device_id=str(uuid.uuid4()), device_owner="compute:nova")
    device = f"tap{port['id'][:11]}"

    def os_vif(verb):

        host.run(python, "-I", HERE / "plug_as_nova.py", verb, input=json.dumps([port, network]))

    def added_by_os_vif():
        ids = host.run("ovs-vsctl", "--if-exists", "get", "interface", device, "external_ids")
        return port["device_id"] in ids.stdout

    with lab.server.call(NovaApi, PORT) as nova:
        os_vif("plug")
        assert added_by_os_vif()
        lab.api.wait_for(port["id"], "ready")
        assert lab.api.get("port", port["id"])["status"] == "DOWN"
        assert nova.events == []

        guest = lab.guest(port, host)
        nova.wait_for(port, "plugged")
        assert lab.api.get("port", port["id"])["status"] == "ACTIVE"
        assert ping(guest, peer.address)
        assert added_by_os_vif()

        guest.stop()
        nova.wait_for(port, "unplugged")
        with closing(Tap(host, device)):  # As libvirt starts a guest.
            nova.wait_for(port, "plugged")
        os_vif("unplug")
        assert not added_by_os_vif()
        nova.wait_for(port, "unplugged")
        lab.api.delete("port", port["id"])
        nova.wait_for(port, "deleted")
        assert nova.about(port) == ["plugged", "unplugged"] * 2 + ["deleted"]
