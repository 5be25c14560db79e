"""Bringing a new lab up: its switches, then its server and hosts side by side."""

import os
import re
import socket
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TYPE_CHECKING

from quantum.client import Client
from quantum.errors import ApiError, Unreachable
from quantum.lab import machines, outside
from quantum.lab.machines import SERVER_PORT, Host, Sections
from quantum.lab.places import Part
from quantum.lab.processes import wait_until
from quantum.model.quotas import KINDS, NO_LIMIT

if TYPE_CHECKING:
    from quantum.lab.cloud import Lab

_PLUGINS = ("basic_vlan", "vxlan", "flat", "cluster")
_PLUGIN_SETTINGS: Sections = {
    "flat": {"physical_networks": "physnet1, public"},
    "flat_dhcp": {
        "flat_interface": "eth0",
        "fixed_range": "10.0.0.0/24",
        "public_range": outside.CIDRS[0],
    },
}


def build_network(lab: "Lab", listener: socket.socket, owner: ExitStack | None) -> None:
    """Given an `owner`, the lab ends when that is closed, or when this process ends."""
    with ExitStack() as stack:
        lifeline = None
        if owner is not None:
            lifeline, held = os.pipe()
            stack.callback(os.close, lifeline)
            owner.callback(os.close, held)
        lab.management.start(lifeline)
    lab.trunk.start()
    lab.public_switch.start()
    address = machines.management_address(machines.RELAY_NUMBER)
    lab.management.ip(f"address add {address}/24 dev management")
    relay = [*machines.PYTHON, "quantum.lab.relay", lab.server.address, str(SERVER_PORT)]
    Part(lab.management, "relay", relay).start(stdin=listener.fileno())


def start_machines(lab: "Lab", server_config: Sections, agent_config: Sections) -> None:
    lab.server.configure(_server_settings(lab, server_config.get("server", {})), server_config)
    pool = ThreadPoolExecutor(8)
    try:
        serving = pool.submit(lab.server.start)
        starts = [
            pool.submit(_start_host, lab, host, serving.result, agent_config) for host in lab.hosts
        ]
        for start in (serving, *starts):
            start.result()
    except BaseException as error:
        lab.management.close()  # Ends the others' waiting.
        if isinstance(error, ApiError | Unreachable):
            raise lab.server.daemon.failure(f"failed a request ({error})") from error
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _server_settings(lab: "Lab", given: Mapping[str, object]) -> Sections:
    server = {
        "listen": f"{lab.server.address}:{SERVER_PORT}",
        "allow_plain_http": "true",
        "state_dir": lab.server.inside / "state",
        "plugins": ", ".join(dict.fromkeys([lab.plugin, *_PLUGINS])),
    }
    enabled = re.findall(r"\w+", str(given.get("plugins", server["plugins"])))
    plugins = {name: _PLUGIN_SETTINGS[name] for name in enabled if name in _PLUGIN_SETTINGS}
    return {
        "server": server,
        "quotas": dict.fromkeys(KINDS, NO_LIMIT),
        "metadata": {"address": machines.METADATA_ADDRESS},
        **plugins,
    }


def _start_host(
    lab: "Lab", host: Host, wait_for_server: Callable[[], None], more: Sections
) -> None:
    began = time.monotonic()
    host.power_on()
    for part in host.parts[:-1]:
        part.start()
    wait_for_server()
    with Client(lab.url, lab.token) as api:
        agent = {
            "server": f"http://{lab.server.address}:{SERVER_PORT}",
            "token": api.create("token", role="agent", hosts=[host.name])["secret"],
            "host": host.name,
            "switch": lab.switch,
            "state_dir": host.inside / "state",
            "uplinks": "physnet1:eth1, public:eth2",
            "tunnel_address": host.address,
            "network_host": str(host in lab.network_hosts).lower(),
            "hypervisor": "netns",
        }
        ovs = {"ovs": {"datapath_type": lab.datapath}} if lab.datapath else {}
        host.configure({"agent": agent, **ovs}, more)
        # An agent whose switch does not work tries for ever. How long the server took to start
        # shows how long a sound agent can need on this machine.
        host.agent.start(seconds=30 + 10 * (time.monotonic() - began))
        if not wait_until(lambda: api.list("agent", host=host.name), 30):
            raise host.agent.failure("did not register")
