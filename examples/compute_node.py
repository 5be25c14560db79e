"""A compute node that loads its VIF driver itself, and starts guests with virsh.

    export QUANTUM_URL=... QUANTUM_TOKEN=$(quantum token create --role compute --host HOST)
    python compute_node.py start HOST GUEST NETWORK_ID DOMAIN.xml
    python compute_node.py unplug HOST GUEST

It keeps no state: a port's device_id says whose it is. After a crash, run the same command again.
"""

import subprocess
import sys
from pathlib import Path

from quantum.client import Client
from quantum.errors import QuantumError
from quantum.vif import load_driver


def start(api: Client, host: str, guest: str, network_id: str, domain_file: str) -> None:
    mine = {"binding:host_id": host, "device_id": guest, "network_id": network_id}
    (port,) = api.list("port", mine) or [api.create("port", mine, device_owner="compute:example")]
    api.wait_for(port["id"], "ready")
    vif = api.vif(port["id"])  # The plugin's binding names the driver and the VLAN.
    boot(guest, Path(domain_file).read_text(), nic=load_driver(vif.driver).describe(vif))
    api.wait_for(port["id"], "active")
    print(*(address.ip_address for address in vif.addresses))


def unplug(api: Client, host: str, guest: str) -> None:
    for port in api.list("port", {"binding:host_id": host, "device_id": guest}):
        if port["binding:vif_type"] != "binding_failed":
            vif = api.vif(port["id"])
            load_driver(vif.driver).unplug(vif, guest)
        api.delete("port", port["id"])  # Last, so that a crash leaves it for the next run to find.


def boot(guest: str, domain: str, nic: str) -> None:
    """The compute node's own business: start the guest with this NIC, unless it is running."""
    virsh = ["virsh", "--connect", "qemu:///system", "--quiet"]
    if guest not in subprocess.check_output([*virsh, "list", "--name"], text=True).splitlines():
        xml = domain.replace("</devices>", f"{nic}</devices>")
        subprocess.run([*virsh, "create", "/dev/stdin"], input=xml, text=True, check=True)


if __name__ == "__main__":
    try:
        match sys.argv[1:]:
            case ["start", host, guest, network_id, domain_file]:
                start(Client.from_env(), host, guest, network_id, domain_file)
            case ["unplug", host, guest]:
                unplug(Client.from_env(), host, guest)
            case _:
                sys.exit(__doc__)
    except QuantumError as error:
        sys.exit(str(error))
