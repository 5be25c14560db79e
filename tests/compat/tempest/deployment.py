"""What neutron-tempest-plugin expects a cloud to have: default pools, and two network hosts.

    deployment.py URL TOKEN-FILE

It prints a line when they are there. The hosts only pretend: until this is stopped, they report
that all that they are given works.
"""

import sys
import time
from pathlib import Path

from quantum.client import Client
from quantum.model import Host
from quantum.model.hoststate import HostState, HostUpdate, Receipt

HOSTS = {"host1": "192.0.2.1", "host2": "192.0.2.2"}


def prepare(api):
    for prefix, length in (("10.128.0.0/16", 26), ("fd00:128::/48", 64)):
        default = {"default_prefixlen": length, "is_default": True, "shared": True}
        api.create("subnetpool", default, name=f"default-{length}", prefixes=[prefix])
    names = {f"{kind}_name": f"auto_allocated_{kind}" for kind in ("network", "subnet", "router")}
    body = {"auto_allocation_defaults": {**names, "cidr": None}}
    api.request("PUT", "/auto-allocation-defaults", body, reply=dict)
    for name, address in HOSTS.items():
        host = Host(
            name=name,
            hypervisor="pretend",
            switch="pretend",
            vif_type="tap",
            uplinks={"physnet1": "eth1"},
            tunnel_address=address,
            runs_services=True,
            network_host=True,
        )
        api.request("PUT", f"/hosts/{name}", host, reply=Receipt)


def obey(api, name):
    state = HostState().updated(api.request("GET", f"/hosts/{name}/state", reply=HostUpdate))
    report = {
        "ports": [
            {"port_id": port.id, "binding_id": port.binding_id, "wired": True}
            for port in state.ports.values()
        ],
        "routers": [
            {"router_id": router.id, "serial": router.serial, "state": "active"}
            for router in state.routers.values()
        ],
        "released": [release.id for release in state.releases],
    }
    api.request("POST", f"/hosts/{name}/reports", report, reply=Receipt)


if __name__ == "__main__":
    with Client(sys.argv[1], Path(sys.argv[2]).read_text().strip()) as api:
        prepare(api)
        print("ready", flush=True)
        while True:
            for name in HOSTS:
                obey(api, name)
            time.sleep(1)
