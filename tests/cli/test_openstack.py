"""Unmodified OpenStack clients, with nothing but the clouds.yaml that the server wrote."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import ServerProcess, environment, quantum


@pytest.fixture
def run(tmp_path):
    """Runs a client of a server that has TLS, so that the file's `cacert` is used too."""
    quantum("cert", "create", "localhost", "--state-dir", tmp_path / "state")
    with ServerProcess(tmp_path) as server:
        cloud = {"OS_CLIENT_CONFIG_FILE": server.state / "clouds.yaml", "OS_CLOUD": "quantum"}

        def run(*command):
            done = subprocess.run(
                command, env=environment(**cloud, HOME=tmp_path), capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
            return done.stdout

        run.api = server.api
        yield run


def test_the_openstack_command(run):
    def openstack(line):
        shows = {"create", "list", "show"} & set(line.split())
        program = Path(sys.executable).with_name("openstack")
        out = run(program, *shlex.split(line), *(["-f", "json"] if shows else []))
        return json.loads(out) if shows else out

    vlan = "--provider-network-type vlan --provider-segment 42"
    network = openstack(f"network create web {vlan} --project blue --tag a")
    assert (network["provider:segmentation_id"], network["project_id"]) == (42, "blue")
    openstack(
        "subnet create v4 --network web --subnet-range 10.0.0.0/24 --dns-nameserver 10.0.0.53"
    )
    port = openstack(
        "port create p --network web --fixed-ip subnet=v4,ip-address=10.0.0.9 --host h"
    )
    openstack("network set web --mtu 1400 --share --tag b")
    route = "destination=10.9.0.0/16,gateway=10.0.0.7"
    openstack(f"subnet set v4 --dns-nameserver 10.0.0.54 --host-route {route}")
    openstack("port set p --disable --fixed-ip subnet=v4")

    (changed,) = run.api.list("network")
    assert (changed["mtu"], changed["shared"], sorted(changed["tags"])) == (1400, True, ["a", "b"])
    assert [row["Name"] for row in openstack("network list --long --share")] == ["web"]
    (subnet,) = openstack("subnet list --long --network web")
    assert (len(subnet["Name Servers"]), len(subnet["Host Routes"])) == (2, 1)
    (row,) = openstack("port list --long --fixed-ip ip-address=10.0.0.9")
    assert (row["ID"], len(row["Fixed IP Addresses"])) == (port["id"], 2)
    assert not run.api.get("port", port["id"])["admin_state_up"]

    for line in ("port delete p", "subnet delete v4", "network delete web"):
        openstack(line)
    assert run.api.list("network") == []


SDK = """
import openstack
net = openstack.connect().network
network = net.create_network(name="web")
subnet = net.create_subnet(network_id=network.id, ip_version=6, cidr="fd00:1::/64")
ports = list(net.create_ports([{"network_id": network.id}] * 5))
net.update_network(network, name="www", if_revision=net.get_network(network.id).revision_number)
net.update_subnet(subnet, name="six")
net.update_port(ports[0], name="first")
print([n.name for n in net.networks()], [s.name for s in net.subnets()])
print(len(list(net.ports(limit=2))), net.find_port("first").fixed_ips[0]["ip_address"])
for port in ports:
    net.delete_port(port, ignore_missing=False)
net.delete_subnet(subnet, ignore_missing=False)
net.delete_network(network, ignore_missing=False)
"""


def test_the_sdk(run):
    assert run(sys.executable, "-c", SDK).splitlines() == ["['www'] ['six']", "5 fd00:1::1"]
    assert run.api.list("network") == []


ADDRESSES = """
import openstack
net = openstack.connect().network
pool = net.create_subnet_pool(
    name="all", prefixes=["10.8.0.0/16"], default_prefix_length=24, is_default=True
)
net.update_subnet_pool(pool, prefixes=["10.8.0.0/15"])
print([(p.prefixes, p.default_prefix_length) for p in net.subnet_pools(is_default=True)])
network = net.create_network(name="web")
net.update_segment(next(net.segments(network_id=network.id)), name="east")
west = net.create_segment(name="west", network_id=network.id, network_type="vlan")
on = {"network_id": network.id, "ip_version": 4}
net.create_subnet(**on, segment_id=net.find_segment("east").id, use_default_subnet_pool=True)
net.create_subnet(**on, segment_id=west.id, subnet_pool_id=pool.id, prefix_length=28)
print(net.create_port(network_id=network.id).ip_allocation)
print([(a.total_ips, a.used_ips) for a in net.network_ip_availabilities(ip_version=4)])
found = net.find_network_ip_availability(network.id, ignore_missing=False)
print([each["cidr"] for each in found.subnet_ip_availability])
net.delete_subnet(next(net.subnets(segment_id=west.id)), ignore_missing=False)
net.delete_segment(west, ignore_missing=False)
"""


def test_the_sdk_on_pools_segments_and_availability(run):
    assert run(sys.executable, "-c", ADDRESSES).splitlines() == [
        "[(['10.8.0.0/15'], 24)]",
        "deferred",
        "[(266, 0)]",
        "['10.8.0.0/24', '10.8.1.0/28']",
    ]
    assert [segment["name"] for segment in run.api.list("segment")] == ["east"]


GROUPS = """
import openstack
net = openstack.connect().network
web = net.create_security_group(name="web", stateful=True)
net.update_security_group(web, description="Open")
rule = {"security_group_id": web.id, "direction": "ingress", "protocol": "tcp"}
list(net.create_security_group_rules([rule | {"remote_group_id": web.id}, rule]))
print(sorted(group.name for group in net.security_groups(is_shared=False)))
print(len(list(net.security_group_rules(security_group_id=web.id, direction="ingress"))))
network = net.create_network(is_port_security_enabled=False)
port = net.create_port(
    network_id=network.id,
    is_port_security_enabled=True,
    security_group_ids=[web.id],
    allowed_address_pairs=[{"ip_address": "10.0.0.200"}],
)
print([p.allowed_address_pairs[0]["ip_address"] for p in net.ports(security_group_ids=[web.id])])
net.delete_port(port)
net.delete_security_group(web, ignore_missing=False)
"""


def test_the_sdk_on_security_groups(run):
    lines = run(sys.executable, "-c", GROUPS).splitlines()
    assert lines == ["['default', 'web']", "2", "['10.0.0.200']"]
