"""Calls parts of cloud-init, and prints what they found as JSON. guest_tools.py runs it.

config TEXT          check a network config, and turn it into netplan's
network-data TEXT    the same, from OpenStack's network_data.json
crawl ADDRESS        read the metadata service there, with the OpenStack data source
"""

import json
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cloudinit
import jsonschema
import yaml
from cloudinit import helpers, util
from cloudinit.net import netplan, network_state
from cloudinit.sources import DataSourceOpenStack
from cloudinit.sources.helpers import ec2, openstack


def as_netplan(config):
    schemas = Path(cloudinit.__file__).parent / "config/schemas"
    # Older releases have none.
    for schema in schemas.glob(f"schema-network-config-v{config['version']}.json"):
        jsonschema.validate(config, json.loads(schema.read_text()))
    state = network_state.parse_net_config_data(config, skip_broken=False)
    file = Path("rendered.yaml").absolute()
    renderer = netplan.Renderer({"features": [], "netplan_path": str(file)})
    renderer.render_network_state(state, target="rendered")
    return file.read_text()


def config(text):
    return as_netplan(yaml.safe_load(text)["network"])


def network_data(text):
    data = json.loads(text)
    names = {link["ethernet_mac_address"]: link["id"] for link in data["links"]}
    return as_netplan(openstack.convert_net_json(data, known_macs=names))


def crawl(address):
    def keep_to_the_address(event, arguments):
        if event in ("socket.connect", "socket.sendto"):
            target = arguments[1][0]
        elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
            target = arguments[0]
        else:
            return
        if target != address:
            os.write(2, f"cloud-init was about to use {target}".encode())
            os._exit(1)

    sys.addaudithook(keep_to_the_address)
    url = f"http://{address}"
    # Whatever metadata_urls says, it would read EC2's tree at the usual address, and fall back on
    # that if it doubted its resolver.
    ec2.get_instance_metadata = partial(ec2.get_instance_metadata, metadata_address=url)
    util.is_resolvable_url = lambda url: True
    # It would ask the firmware whether this is OpenStack.
    DataSourceOpenStack.detect_openstack = lambda **_: True

    settings = {
        "datasource_list": ["OpenStack"],
        "datasource": {"OpenStack": {"metadata_urls": [url], "max_wait": 20, "retries": 0}},
    }
    paths = helpers.Paths({"cloud_dir": "cloud", "run_dir": "cloud"})
    distro = SimpleNamespace(fallback_interface="eth0")
    source = DataSourceOpenStack.DataSourceOpenStack(settings, distro, paths)
    assert not source.perform_dhcp_setup
    assert source._get_data()
    return {
        "id": source.get_instance_id(),
        "hostname": source.metadata["local-hostname"],
        "keys": source.get_public_ssh_keys(),
        "user_data": source.userdata_raw.decode(),
        "ec2": source.ec2_metadata,
        "network": source.network_config["config"],
    }


if __name__ == "__main__":
    action = {"config": config, "network-data": network_data, "crawl": crawl}[sys.argv[1]]
    print(json.dumps(action(sys.argv[2])))
