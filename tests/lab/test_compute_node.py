"""examples/compute_node.py, on a lab host with a real libvirtd."""

import sys
import uuid
from pathlib import Path

from quantum.lab.machines import SERVER_PORT
from tests.lab.users import guest_ports
from tests.support.libvirt import Domain, Libvirtd
from tests.support.waiting import wait_for

EXAMPLE = Path(__file__).parents[2] / "examples/compute_node.py"


def test_the_example_starts_a_guest_after_a_crash_and_unplugs_it(new_lab, tmp_path):
    lab = new_lab(hosts=1, agent_config={"agent": {"hypervisor": "libvirt"}})
    (host,) = lab.hosts
    network = lab.network("10.0.0.0/24")
    token = lab.api.create("token", role="compute", hosts=[host.name])["secret"]
    url = f"http://{lab.server.address}:{SERVER_PORT}"
    example = ["env", f"QUANTUM_URL={url}", f"QUANTUM_TOKEN={token}", sys.executable, EXAMPLE]
    with Libvirtd(host) as libvirtd:
        guest = Domain(libvirtd, "vm", str(uuid.uuid4()))
        (tmp_path / "vm.xml").write_text(guest.xml())
        start = [*example, "start", host.name, "vm", network["id"], tmp_path / "vm.xml"]

        host.agent.stop()
        with host.popen(*start) as crashing:
            (port,) = wait_for(lambda: guest_ports(lab), "the example to make its port")
            crashing.kill()
        assert libvirtd.virsh("list", "--name") == ""
        host.agent.start()

        for _ in range(2):
            assert host.run(*start).stdout.split() == ["10.0.0.2"]
            assert [(p["id"], p["status"]) for p in guest_ports(lab)] == [(port["id"], "ACTIVE")]
        assert list(guest.nics()) == [port["mac_address"]]

        host.run(*example, "unplug", host.name, "vm")
        assert (guest.macs(), guest_ports(lab)) == ([], [])
