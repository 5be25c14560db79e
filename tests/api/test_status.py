"""What the status page reads, and `quantum status`."""

import json
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from click.testing import CliRunner

from quantum.cli.status import status
from tests.support.protocol import report
from tests.support.routing import new_floating, new_router, public
from tests.support.servers import Cloud

CONFIG = """plugins = basic_vlan, vxlan, cluster
agent_down_seconds = 3600
[basic_vlan]
vlan_ranges = physnet1:100:103, physnet2
[cluster]
vlan_ranges = physnet1:100:103
[vxlan]
vni_ranges = 1000:1009
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory, new_store):
    with Cloud(tmp_path_factory.mktemp("status"), new_store() + CONFIG) as cloud:
        hosts = [cloud.host(name) for name in ("well", "silent")]
        blue, red = cloud.client("blue"), cloud.client("red")
        outside = public(cloud, name="outside")
        commons = cloud.network("10.9.0.0/24", name="commons", shared=True)
        front = cloud.network("10.1.0.0/28", "fd00::/64", client=blue, name="front")
        secret = cloud.network("10.2.0.0/30", client=red, name="red-net")
        router = new_router(blue, outside, front, name="edge")
        new_router(red, None, name="red-router")
        own = {"project_id": "blue"}
        web = cloud.port(front, "well", name="web", device_id="Vm-100%", **own)
        cloud.port(front, "silent", name="db", **own)
        cloud.port(front, "well", name="off", admin_state_up=False, **own)
        cloud.port(commons, name="visitor", **own)
        cloud.port(commons, name="red-visitor", project_id="red")
        cloud.port(secret, name="red-guest", project_id="red")
        floating = new_floating(blue, outside, web)["floating_ip_address"]
        for host in hosts:
            host.sync()
        cloud.port(front, "well", name="late", **own)
        for n in range(7):
            cloud.port(front, name=f"spare{n}", **own)
        report(cloud, "well", problems=["eth1 is\x1b[2J missing."])
        cloud.sql("UPDATE agents SET heard_at = heard_at - 7200 WHERE host = 'silent'")
        cloud.sql("UPDATE routers SET status = 'ERROR' WHERE name = 'edge'")
        member = cloud.token("blue")
        yield SimpleNamespace(
            cloud=cloud, member=member, web=web, front=front, router=router, floating=floating
        )


def ask(world, path="", token=None, **query):
    return world.cloud.http("GET", f"/v2.0/status{path}?{urlencode(query, True)}", token=token)


def read(world, path="", token=None, **query):
    answer = ask(world, path, token, **query)
    assert (answer.status, answer.headers["cache-control"]) == (200, "no-store"), answer.body
    return next(iter(answer.body.values()))


def names(found):
    return [each["name"] for each in found]


def run(world, *arguments, token=None):
    env = {"QUANTUM_URL": world.cloud.api.url, "QUANTUM_TOKEN": token or world.cloud.admin_token}
    return CliRunner().invoke(status, arguments, env={**env, "QUANTUM_CA": None})


def test_an_admin_sees_what_needs_attention(world):
    found = read(world)
    assert found["attention"] == [
        "No word from the agent of silent.",
        "Problems are reported on well.",
        "1 port is down.",
        "Router edge has failed.",
        "Nothing is free in VLAN 100-103 on physnet1 and 10.2.0.0/30 of red-net.",
    ]
    assert found["ports"] == {"down": 1, "unknown": 1, "active": 1, "disabled": 1, "unplugged": 10}
    assert (found["networks"], found["routers"], found["project_id"]) == (4, 2, None)
    hosts = [(h["name"], h["alive"], h["ports"], h["ports_down"]) for h in found["hosts"]]
    assert hosts == [("silent", False, 1, 0), ("well", True, 3, 1)]
    ranges = [(each["low"], each["high"], each["used"]) for each in found["ranges"]]
    assert ranges == [(100, 103, 4), (1000, 1009, 0)]
    subnets = [(each["cidr"], each["used"], each["size"]) for each in found["subnets"]]
    assert subnets[:2] == [("10.2.0.0/30", 1, 1), ("10.1.0.0/28", 11, 13)]
    assert subnets[-1] == ("fd00::/64", 11, 2**64 - 1)

    extra = world.cloud.port(world.front)
    tight = read(world, project_id="blue")["attention"][-1]
    world.cloud.api.delete("port", extra["id"])
    assert tight == "Little is free in 10.1.0.0/28 of front."


def test_the_picture_joins_networks_to_routers_and_puts_trouble_first(world):
    picture = read(world, "/picture", project_id="blue")
    front, commons = picture["networks"]
    assert (front["cidrs"], front["segments"]) == (["10.1.0.0/28", "fd00::/64"], ["VLAN 102"])
    assert names(front["guests"]["ports"])[:5] == ["late", "db", "web", "off", "spare0"]
    assert names(commons["guests"]["ports"]) == ["visitor"]
    ((router,), (outside,)) = picture["routers"], picture["outside"]
    assert (router["external_network_id"], router["network_ids"]) == (outside["id"], [front["id"]])

    pages = [read(world, "/picture", limit=2, offset=offset) for offset in (0, 2)]
    assert [(p["total"], names(p["networks"]), names(p["routers"])) for p in pages] == [
        (3, ["front", "commons"], ["edge", "red-router"]),
        (3, ["red-net"], []),
    ]


def test_a_member_learns_nothing_of_hosts_or_other_projects(world):
    replies = [read(world, path, world.member) for path in ("", "/picture", "/ports")]
    found, picture, ports = replies
    for word in ("well", '"silent', "red-", '"red"', "VLAN", "physnet", "203.0.113.0/24"):
        assert word not in json.dumps(replies)
    assert (found["hosts"], found["ranges"], found["projects"]) == (None, None, ["blue"])
    assert [each["cidr"] for each in found["subnets"]] == ["10.1.0.0/28", "fd00::/64"]
    assert (found["ports"]["unknown"], found["ports"]["active"], ports["total"]) == (0, 2, 12)
    assert names(picture["networks"] + picture["outside"]) == ["front", "commons", "outside"]
    assert read(world, "/ports", world.member, search="red")["total"] == 0
    assert ask(world, "/ports", world.member, host="well").status == 403
    agent = world.cloud.token(role="agent", hosts=["well"])
    for path in ("", "/picture", "/ports"):
        assert ask(world, path, world.member, project_id="red").status == 403
        assert (ask(world, path, agent).status, ask(world, path, "").status) == (403, 401)


def test_ports_are_found_by_what_one_knows_of_them(world):
    def found(**query):
        return names(read(world, "/ports", **query)["ports"])

    web = world.web
    known = (" WEB ", "vm-100", "%", web["id"][:8], web["mac_address"].upper(), world.floating)
    for search in (*known, web["fixed_ips"][0]["ip_address"]):
        assert found(search=search) == ["web"], search
    assert found(search="_") == found(search="'; --") == []
    assert found(state="unknown") == found(host="silent") == ["db"]
    assert found(network_id=world.front["id"], offset=1, limit=2) == ["db", "web"]


def test_a_bad_query_is_refused(world):
    for query in ({"limit": 201}, {"offset": -1}, {"offset": 10**30}, {"state": ["down"] * 2}):
        assert ask(world, "/ports", **query).status == 400, query
    assert "Did you mean 'search'?" in ask(world, "/ports", serch="web").message


def test_the_command_gives_the_short_form(world):
    done = run(world)
    lines = [" ".join(line.split()) for line in done.output.splitlines()]
    assert (done.exit_code, lines[0]) == (1, "No word from the agent of silent.")
    assert {"Hosts 1 of 2 alive", "VLAN 100-103 on physnet1 4 4 100%"} <= {*lines}
    assert "well eth1 is [2J missing." in lines
    assert any(line.startswith("late") and "Waiting for the agent" in line for line in lines)
    assert lines[-1] == f"More at {world.cloud.api.url}/status"

    member = run(world, token=world.member).output
    assert ("late" in member, "well" in member, "Hosts" in member) == (True, False, False)
    assert json.loads(run(world, "--json", "--project", "red").output)["networks"] == 1
    calm = run(world, token=world.cloud.token("green", "reader"))
    assert (calm.exit_code, calm.output.splitlines()[0]) == (0, "Nothing needs attention.")
    assert ("spelt right" in calm.output, "spelt right" in member) == (True, False)
    refused = run(world, "--project", "red", token=world.member)
    assert (refused.exit_code, "Only an admin" in refused.output) == (2, True)
