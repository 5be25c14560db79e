"""Get me a network: what is found, what is built, and what a failure or an edit leaves."""

import json
import uuid

import pytest

from quantum.errors import ConfigError
from tests.support.servers import Cloud, quantum

DEFAULTS, KEY = "/v2.0/auto-allocation-defaults", "auto_allocation_defaults"
TOPOLOGY = "/v2.0/auto-allocated-topology/"
USUAL = {
    "network_name": "private_network",
    "subnet_name": "private_subnet",
    "router_name": "private_router",
    "cidr": "10.0.0.0/24",
    "external_network_id": None,
    "ipv4_subnetpool_id": None,
    "ipv6_subnetpool_id": None,
}
EXTERNAL = {"router:external": True}


class Project:
    """A new one, and a member of it."""

    def __init__(self, cloud):
        self.cloud, self.id = cloud, f"p.{uuid.uuid4().hex}"
        self.token = cloud.token(self.id)

    def http(self, method, path, body=None):
        return self.cloud.http(method, path, body, token=self.token)

    def retrieve(self, *flags, **fields):
        body = {"retrieve_networks": {"flags": flags, **fields}}
        return self.http("POST", "/v2.0/retrieve-networks", body)

    def ids(self, *flags, **fields):
        answer = self.retrieve(*flags, **fields)
        assert answer.status == 200, answer.body
        return [network["id"] for network in answer.body["networks"]]

    def topology(self, query="", method="GET"):
        return self.http(method, TOPOLOGY + self.id + query)

    def owned(self, kind):
        return self.cloud.api.list(kind, project_id=self.id)

    def counts(self):
        return [len(self.owned(kind)) for kind in ("network", "subnet", "router")]

    def is_refused(self, error, words):
        """By every way in, the dry run too, and with nothing left behind."""
        before = [self.cloud.api.list(kind) for kind in ("network", "subnet", "router", "port")]
        for answer in (
            self.topology("?fields=dry-run"),
            self.topology(),
            self.retrieve("ALLOCATE"),
        ):
            assert answer.error == error
            assert words in answer.message
        assert before == [self.cloud.api.list(k) for k in ("network", "subnet", "router", "port")]


def put(cloud, **changes):
    return cloud.http("PUT", DEFAULTS, {KEY: changes})


def external(cloud, *cidrs, **fields):
    return cloud.network(*cidrs, subnet={"enable_dhcp": False}, **EXTERNAL, **fields)


def pool(cloud, prefix, length, **fields):
    return cloud.api.create("subnetpool", prefixes=[prefix], default_prefixlen=length, **fields)


def plug(cloud, project_id):
    """No agent answers, so the VIF stays, to be looked at."""
    cloud.host("host1")  # Or a slow run finds it dead.
    vif = {"id": str(uuid.uuid4()), "instance": "vm", "host": "host1", "project_id": project_id}
    answer = cloud.http("POST", "/v2.0/vifs?timeout=0", {"vif": vif})
    return cloud.api.get("vif", vif["id"])["network_id"] if answer.status == 504 else answer


@pytest.fixture(scope="module")
def public(common):
    common.host("host1")
    return external(common, "203.0.113.0/24", "2001:db8::/64", name="public", is_default=True)


@pytest.fixture
def blue(common, public):
    yield Project(common)
    assert put(common, **USUAL).status == 200


def test_allocate_builds_a_network_a_subnet_and_a_router_once(common, public, blue):
    assert blue.ids() == []
    (network,) = blue.retrieve("ALLOCATE").body["networks"]
    assert blue.http("GET", f"/v2.0/networks/{network['id']}").body == {"network": network}
    (subnet,), (router,) = blue.owned("subnet"), blue.owned("router")
    assert (network["name"], network["subnets"]) == ("private_network", [subnet["id"]])
    assert (subnet["name"], subnet["cidr"]) == ("private_subnet", "10.0.0.0/24")
    assert router["name"] == "private_router"
    assert router["external_gateway_info"]["network_id"] == public["id"]
    (port,) = common.api.list("port", device_id=router["id"], network_id=network["id"])
    assert port["fixed_ips"][0]["ip_address"] == subnet["gateway_ip"]

    assert blue.ids("ALLOCATE") == blue.ids() == [network["id"]]
    found = {"id": network["id"], "project_id": blue.id, "tenant_id": blue.id}
    assert blue.topology().body == {"auto_allocated_topology": found}
    assert blue.http("GET", TOPOLOGY + "None").body == {"auto_allocated_topology": found}
    assert blue.counts() == [1, 1, 1]


def test_flags_and_ids_choose_what_is_found_and_only_a_post_builds(common, blue):
    shared, foreign = (common.network(shared=each)["id"] for each in (True, False))
    try:
        assert blue.ids("SHARED") == blue.ids("SHARED", "ALLOCATE") == [shared]
        assert blue.ids("ALLOCATE", ids=[foreign, shared]) == []
        assert blue.http("GET", "/v2.0/retrieve-networks?flags=ALLOCATE").body == {"networks": []}
        assert (
            blue.topology("?fields=dry-run").body["auto_allocated_topology"]["id"] == "dry-run=pass"
        )
        assert blue.counts() == [0, 0, 0]

        own = [common.network(project_id=blue.id)["id"] for _ in range(2)]
        assert sorted(blue.ids("ALLOCATE")) == sorted(own)
        assert blue.ids("SHARED", ids=[own[1], foreign]) == [own[1]]
        query = f"?flags=SHARED&ids={own[0]},{shared}&ids={foreign}&tenant_id={blue.id}&fields=id"
        found = common.http("GET", "/v2.0/retrieve-networks" + query).body["networks"]
        assert sorted(map(str, found)) == sorted(str({"id": id}) for id in (own[0], shared))
        assert blue.topology().body["auto_allocated_topology"]["id"] not in own
    finally:
        common.api.delete("network", shared)


def test_only_an_admin_names_another_project_and_a_reader_builds_nothing(common, blue):
    red, reader = Project(common), common.token(blue.id, "reader")
    body = {"retrieve_networks": {"flags": ["ALLOCATE"], "tenant_id": blue.id}}
    requests = [
        ("POST", "/v2.0/retrieve-networks", body),
        ("GET", TOPOLOGY + blue.id),
        ("DELETE", TOPOLOGY + blue.id),
        ("GET", DEFAULTS),
        ("PUT", DEFAULTS, {KEY: {"network_name": "mine"}}),
        ("POST", "/v2.0/choose-network", {"choose_network": {"host": "host1"}}),
    ]
    for token in (red.token, reader, common.token(role="agent", hosts=["host1"])):
        assert {common.http(*each, token=token).status for each in requests} == {403}
    assert red.http("GET", f"/v2.0/retrieve-networks?project_id={blue.id}").status == 403
    assert blue.counts() == [0, 0, 0]
    assert common.http(*requests[0]).body["networks"][0]["project_id"] == blue.id
    assert [common.http(*each, token=reader).status for each in requests[:2]] == [200, 200]


def test_a_bad_request_is_named(blue):
    for fields, words in [
        ({"flags": ["ALOCATE"]}, "SHARED, ALLOCATE"),
        ({"flags": "ALLOCATE"}, "not a list"),
        ({"ids": ["red"]}, "UUID"),
        ({"ids": [str(uuid.uuid4())] * 1001}, "at most 1000"),
        ({"project_id": blue.id, "tenant_id": "red"}, "do not match"),
        ({"project_id": " "}, "empty"),
        ({"flag": []}, "flags"),
    ]:
        answer = blue.http("POST", "/v2.0/retrieve-networks", {"retrieve_networks": fields})
        assert (answer.status, words in answer.message) == (400, True), answer.body
    assert blue.http("GET", "/v2.0/retrieve-networks?flag=SHARED").status == 400
    assert blue.topology("?fields=id").status == 400
    assert blue.counts() == [0, 0, 0]


def test_the_defaults_are_checked_when_set(common, public, blue):
    v4, tiny = pool(common, "10.64.0.0/16", 24)["id"], pool(common, "10.65.0.0/16", 30)["id"]
    for changes, words in [
        ({"cidr": "10.0.0.0"}, "CIDR"),
        ({"cidr": "10.0.0.0/30"}, "no room"),
        ({"cidr": "fd00::/64"}, "ipv6_subnetpool_id"),
        ({"cidr": "224.0.0.0/24"}, "not for hosts"),
        ({"cidr": "203.0.0.0/16"}, "overlaps 203.0.113.0/24"),
        ({"external_network_id": external(common, "10.0.0.0/16")["id"]}, "overlaps"),
        ({"external_network_id": common.network()["id"]}, "not an external"),
        ({"external_network_id": str(uuid.uuid4())}, "could not be found"),
        ({"ipv4_subnetpool_id": str(uuid.uuid4())}, "could not be found"),
        ({"ipv4_subnetpool_id": tiny}, "no room"),
        ({"ipv6_subnetpool_id": v4}, "IPv4 pool"),
        ({"router_name": None}, "string"),
        ({"subnet_name": "x" * 256}, "255"),
        ({"cird": "10.0.0.0/24"}, "cidr"),
    ]:
        answer = put(common, network_name="changed", **changes)
        assert (answer.status in (400, 404), words in answer.message) == (True, True), answer.body
    assert common.http("GET", DEFAULTS).body == {KEY: USUAL}


def test_pools_give_each_project_its_own_prefixes_until_they_run_out(common, blue):
    v4, v6 = pool(common, "10.66.0.0/23", 24), pool(common, "2001:db8:66::/48", 64)
    put(common, ipv4_subnetpool_id=v4["id"], ipv6_subnetpool_id=v6["id"], subnet_name="s")
    red, green = Project(common), Project(common)
    for n, project in enumerate((blue, red)):
        project.ids("ALLOCATE")
        found = {(s["name"], s["cidr"], s["ipv6_ra_mode"]) for s in project.owned("subnet")}
        prefix = f"2001:db8:66:{n}::/64".replace(":0::", "::")
        assert found == {("s_v4", f"10.66.{n}.0/24", None), ("s_v6", prefix, "slaac")}
    green.is_refused((409, "AutoAllocationFailure"), f"pool {v4['id']} has no free /24")
    assert blue.topology(method="DELETE").status == 204
    green.ids("ALLOCATE")
    assert "10.66.0.0/24" in [subnet["cidr"] for subnet in green.owned("subnet")]


def test_with_no_cidr_the_default_pools_serve_as_in_neutron(common, blue):
    put(common, cidr=None)
    blue.is_refused((409, "AutoAllocationFailure"), "No default subnetpools defined")
    default = pool(common, "10.67.0.0/16", 26, is_default=True, shared=True)
    blue.topology()
    assert [subnet["cidr"] for subnet in blue.owned("subnet")] == ["10.67.0.0/26"]
    common.api.update("subnetpool", default["id"], is_default=False)


def test_what_a_default_names_may_be_lacking_or_gone(common, blue):
    failure, bare = (409, "AutoAllocationFailure"), external(common)
    put(common, external_network_id=bare["id"])
    blue.is_refused(failure, "no IPv4 subnet")
    common.api.delete("network", bare["id"])
    blue.is_refused(failure, f"{bare['id']} is deleted")
    gone = pool(common, "10.68.0.0/16", 24)
    put(common, external_network_id=None, ipv4_subnetpool_id=gone["id"])
    common.api.delete("subnetpool", gone["id"])
    blue.is_refused(failure, f"{gone['id']} is deleted")


@pytest.mark.parametrize("mode", ["distributed", "single"])
def test_a_lack_of_an_external_network_an_address_or_a_vlan_is_named(tmp_path, mode):
    config = f"[server]\ndefault_router_mode = {mode}\n[basic_vlan]\nvlan_ranges = physnet1:1:2\n"
    with Cloud(tmp_path, config) as cloud:
        blue, failure = Project(cloud), (409, "AutoAllocationFailure")
        blue.is_refused(failure, "Deployment error: No default router:external network.")
        last = cloud.port(external(cloud, "203.0.113.0/30", is_default=True))
        blue.is_refused(failure, "no free address")
        cloud.api.delete("port", last["id"])
        hog = cloud.network()
        blue.is_refused((503, "NoNetworkAvailable"), "No VLAN id is free")
        cloud.api.delete("network", hog["id"])
        assert len(blue.ids("ALLOCATE")) == 1


@pytest.mark.parametrize("kind", ["network", "subnet", "router"])
def test_a_lack_of_quota_is_named(common, blue, kind):
    assert common.http("PUT", f"/v2.0/quotas/{blue.id}", {"quota": {kind: 0}}).status == 200
    blue.is_refused((409, "OverQuota"), f"['{kind}']")
    message = plug(common, blue.id).message
    assert f"['{kind}']" in message
    assert message.endswith("0 of 0 in use). Ask an admin to raise its quota.")
    common.http("PUT", f"/v2.0/quotas/{blue.id}", {"quota": {kind: 1}})
    passed = {"auto_allocated_topology": {"id": "dry-run=pass", "project_id": blue.id}}
    assert blue.topology("?fields=dry-run").body == passed
    assert blue.topology().status == 200


def test_edits_are_never_undone_and_a_deleted_network_is_built_anew(common, blue):
    (first,) = blue.ids("ALLOCATE")
    (subnet,), (router,) = blue.owned("subnet"), blue.owned("router")
    blue.http("PUT", f"/v2.0/networks/{first}", {"network": {"name": "mine"}})
    detach = f"/v2.0/routers/{router['id']}/remove_router_interface"
    assert blue.http("PUT", detach, {"subnet_id": subnet["id"]}).status == 200
    assert blue.http("DELETE", f"/v2.0/subnets/{subnet['id']}").status == 204
    (found,) = blue.retrieve("ALLOCATE").body["networks"]
    assert (found["id"], found["name"], found["subnets"]) == (first, "mine", [])
    assert blue.topology().body["auto_allocated_topology"]["id"] == first

    assert blue.http("DELETE", f"/v2.0/networks/{first}").status == 204
    (second,) = blue.ids("ALLOCATE")
    assert second != first
    assert [each["id"] for each in blue.owned("router")] == [router["id"]]

    assert blue.http("PUT", detach, {"subnet_id": blue.owned("subnet")[0]["id"]}).status == 200
    assert blue.http("DELETE", f"/v2.0/routers/{router['id']}").status == 204
    assert (blue.ids("ALLOCATE"), blue.counts()) == ([second], [1, 1, 0])
    assert blue.topology(method="DELETE").status == 204
    assert blue.counts() == [0, 0, 0]


def test_delete_takes_all_or_nothing_and_spares_a_router_with_other_work(common, blue):
    assert blue.topology(method="DELETE").status == 204
    port = common.port({"id": blue.ids("ALLOCATE")[0]}, "host1", project_id=blue.id)
    before = blue.owned("port")
    assert blue.topology(method="DELETE").error == (409, "NetworkInUse")
    assert (blue.counts(), blue.owned("port")) == ([1, 1, 1], before)
    common.api.delete("port", port["id"])
    assert blue.topology(method="DELETE").status == 204
    assert (blue.counts(), blue.owned("port")) == ([0, 0, 0], [])

    blue.topology()
    (router,) = blue.owned("router")
    other = common.network("10.1.0.0/24", client=common.client(blue.id))
    attach = f"/v2.0/routers/{router['id']}/add_router_interface"
    blue.http("PUT", attach, {"subnet_id": other["subnets"][0]})
    assert blue.topology(method="DELETE").status == 204
    assert (blue.ids(), blue.counts()) == ([other["id"]], [1, 1, 1])


def test_a_plug_with_no_network_builds_one_and_lists_several(common, blue):
    assert plug(common, blue.id) == plug(common, blue.id) == blue.ids()[0]
    assert blue.counts() == [1, 1, 1]
    body = {"choose_network": {"host": "host1", "project_id": blue.id}}
    own, other = (common.token(role="compute", hosts=[host]) for host in ("host1", "host2"))
    assert [common.http("POST", "/v2.0/choose-network", body, token=own).body["network"]["id"]] == (
        blue.ids()
    )
    assert common.http("POST", "/v2.0/choose-network", body, token=other).status == 403
    common.network(project_id=blue.id)
    assert all(id in plug(common, blue.id).message for id in blue.ids())
    assert len(blue.ids()) == 2


@pytest.mark.parametrize("plugin", ["vxlan", "cluster"])
def test_other_plugins_build_one_too(tmp_path, plugin):
    with Cloud(tmp_path, f"[server]\nplugins = {plugin}\n") as cloud:
        cloud.host("host1")
        external(cloud, "203.0.113.0/24", is_default=True)
        built = cloud.api.get("network", plug(cloud, "admin"))
        assert (built["name"], built["provider:plugin"]) == ("private_network", plugin)


def test_flat_chooses_its_shared_network_and_builds_none(tmp_path):
    config = "[server]\nplugins = flat\n[flat]\nphysical_networks = physnet1, public\n"
    with Cloud(tmp_path, config) as cloud:
        cloud.host("host1")
        external(cloud, is_default=True, **{"provider:physical_network": "public"})
        assert "make a shared one" in plug(cloud, "admin").message
        lan = cloud.network(shared=True, **{"provider:physical_network": "physnet1"})
        assert plug(cloud, "blue") == plug(cloud, "admin") == lan["id"]
        assert sorted(port["project_id"] for port in cloud.api.list("port")) == ["admin", "blue"]


def test_project_vlan_cuts_each_project_a_subnet_of_its_range(tmp_path, new_store):
    section = (
        "plugins = project_vlan\n[project_vlan]\nnetwork_size = 64\nfixed_range = 10.8.0.0/25\n"
    )
    with Cloud(tmp_path, new_store() + section) as cloud:
        cloud.host("host1")
        external(cloud, "203.0.113.0/24", is_default=True)
        cloud.network(shared=True)
        blue, red, green = (Project(cloud) for _ in range(3))
        assert [plug(cloud, blue.id)] == blue.ids()
        red.ids("ALLOCATE")
        assert [p.owned("subnet")[0]["cidr"] for p in (blue, red)] == [
            "10.8.0.0/26",
            "10.8.0.64/26",
        ]
        assert len({p.owned("network")[0]["provider:segmentation_id"] for p in (blue, red)}) == 2
        green.is_refused((409, "AutoAllocationFailure"), "no free /26")
        assert "[project_vlan]" in put(cloud, cidr="10.9.0.0/24").message

        cloud.config = cloud.config.replace("/25", "/24")
        cloud.restart()
        green.ids("ALLOCATE")
        assert green.owned("subnet")[0]["cidr"] == "10.8.0.128/26"
        cloud.config = cloud.config.replace("10.8.", "10.9.")
        with pytest.raises(ConfigError, match=r"was 10\.8\.0\.0/24, and can only grow"):
            cloud.restart()


@pytest.mark.parametrize(
    "line", ["network_size = 100", "network_size = 4", "fixed_range = 224.0.0.0/8"]
)
def test_project_vlan_refuses_a_range_that_cannot_work(tmp_path, line):
    config = f"[server]\nplugins = project_vlan\n[project_vlan]\n{line}\n"
    with pytest.raises(ConfigError, match=line.split()[0]), Cloud(tmp_path, config):
        pass


def test_the_command_sets_unsets_and_shows_the_defaults(tmp_path):
    with Cloud(tmp_path) as cloud:
        public = external(cloud, "203.0.113.0/24", name="public")
        options = ["--cidr", "", "--external-network", "public", "--router-name", "way [out]"]
        changed = quantum("auto-allocation", "set", *options, "--state-dir", tmp_path)
        assert "way [out]" in changed.stdout, changed.stderr
        shown = quantum("auto-allocation", "show", "--json", "--state-dir", tmp_path)
        changes = {"cidr": None, "external_network_id": public["id"], "router_name": "way [out]"}
        assert json.loads(shown.stdout) == {KEY: USUAL | changes}
