"""Quotas. tests/api/test_races.py has them across servers."""

import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import make_url

from quantum.config import Config
from quantum.errors import ConfigError, OverQuota
from quantum.model.quotas import QuotaSettings
from tests.support.protocol import linux_host
from tests.support.servers import Cloud
from tests.support.statements import statements

DEFAULTS = {
    "network": 100,
    "subnet": 100,
    "subnetpool": -1,
    "port": 500,
    "shared_ip": 50,
    "router": 7,
    "floatingip": 50,
    "security_group": 10,
    "security_group_rule": 100,
    "rbac_policy": 10,
}


@pytest.fixture(scope="module")
def common(tmp_path_factory, new_store):
    with Cloud(tmp_path_factory.mktemp("quotas"), new_store() + "[quotas]\nrouter = 7") as cloud:
        yield cloud


@pytest.fixture(scope="module")
def public(common):
    return common.network("203.0.113.0/24", shared=True, **{"router:external": True})["id"]


class Project:
    def __init__(self, cloud, **limits):
        self.cloud, self.id = cloud, uuid.uuid4().hex
        self.api, self.path = cloud.client(self.id), f"/v2.0/quotas/{self.id}"
        assert self.set(**limits).status == 200

    def set(self, **limits):
        return self.cloud.http("PUT", self.path, {"quota": limits})

    @property
    def used(self):
        details = self.cloud.http("GET", f"{self.path}/details").body["quota"]
        return {kind: each["used"] for kind, each in details.items() if each["used"]}


def over(kind):
    return pytest.raises(OverQuota, match=rf"^Quota exceeded for resources: \['{kind}'\]\. ")


def test_an_admin_sets_lists_and_resets_a_projects_limits(common):
    project = Project(common)
    path, http = project.path, common.http
    assert http("GET", path).body == {"quota": DEFAULTS}
    assert project.set(network=0, port="-1").body["quota"] == DEFAULTS | {"network": 0, "port": -1}
    own = project.set(port=3).body["quota"]
    assert http("GET", f"{path}.json").body["quota"] == own == DEFAULTS | {"network": 0, "port": 3}
    assert http("GET", f"{path}/default").body["quota"] == DEFAULTS
    details = http("GET", f"{path}/details.json").body["quota"]
    assert details == {kind: {"used": 0, "limit": own[kind], "reserved": 0} for kind in own}
    assert {"project_id": project.id, "tenant_id": project.id, **own} in common.api.list("quota")
    assert common.api.list("quota", project_id=project.id, fields="port") == [{"port": 3}]
    assert http("DELETE", path).status == 204
    assert http("GET", path).body["quota"] == DEFAULTS
    assert common.api.list("quota", project_id=project.id) == []


def test_a_project_reads_its_own_and_changes_none(common):
    token = common.token("own")
    for end in ("", "/default", "/details"):
        assert common.http("GET", f"/v2.0/quotas/own{end}", token=token).status == 200
        assert common.http("GET", f"/v2.0/quotas/other{end}", token=token).status == 403
        assert common.http("GET", f"/v2.0/quotas/own{end}", token="").status == 401
    for method, end in (("GET", ""), ("PUT", "/own"), ("DELETE", "/own")):
        answer = common.http(method, f"/v2.0/quotas{end}", {"quota": {"port": -1}}, token=token)
        assert answer.status == 403


def test_a_bad_limit_changes_nothing(common):
    project = Project(common)
    project.api.create("router")
    bad = [{"port": value} for value in (-2, 2**31, 1.5, True, None, "many")]
    bad += [{"ports": 1}, {"security_group_rule": 2**31}, {"router": 0}]
    for limits in [*bad, {"force": True, "check_limit": True}]:
        assert project.set(network=1, **limits).status == 400, limits
    assert common.http("PUT", f"/v2.0/quotas/{'x' * 256}", {"quota": {"port": 1}}).status == 400
    assert project.set().body["quota"] == DEFAULTS
    assert project.set(router=0, force=True).body["quota"]["router"] == 0
    (router,) = project.api.list("router")
    project.api.update("router", router["id"], name="still mine")
    project.api.delete("router", router["id"])
    assert project.used == {}


@pytest.mark.parametrize(
    "line", ["port = -2", "security_group_rule = 20001", "ports = 1", "rbac_policy = 10"]
)
def test_a_bad_default_names_its_line(line):
    with pytest.raises(ConfigError, match="line 2"):
        Config(f"[quotas]\n{line}").section("quotas", QuotaSettings)


def test_each_kind_is_limited_even_for_an_admin_and_a_deletion_makes_room(common, public):
    project = Project(common)
    network_id = project.api.create("network")["id"]
    (group,) = project.api.list("security_group")
    rule = {"security_group_id": group["id"], "direction": "ingress"}
    bodies = {
        "network": lambda n: {},
        "subnet": lambda n: {"network_id": network_id, "cidr": f"10.0.{n}.0/24", "ip_version": 4},
        "subnetpool": lambda n: {"prefixes": ["10.0.0.0/8"]},
        "port": lambda n: {"network_id": network_id},
        "router": lambda n: {"external_gateway_info": {"network_id": public}, "distributed": False},
        "floatingip": lambda n: {"floating_network_id": public},
        "security_group": lambda n: {},
        "security_group_rule": lambda n: rule | {"protocol": str(100 + n)},
    }
    for kind, body in bodies.items():
        before = project.used
        project.set(**{kind: before.get(kind, 0) + 1})
        for api in (project.api, common.api):
            bulk = {f"{kind}s": [body(n) | {"project_id": project.id} for n in (1, 2)]}
            with over(kind):
                api.request("POST", f"/{kind.replace('_', '-')}s", bulk, reply=dict)
        for _ in range(2):
            made = project.api.create(kind, body(1))
            with over(kind):
                project.api.create(kind, body(2))
            assert project.used[kind] == len(common.api.list(kind, project_id=project.id))
            project.api.delete(kind, made["id"])
        assert project.used == before


def test_racing_bulks_fill_a_quota_exactly(common):
    project = Project(common, port=10)
    network_ids = [project.api.create("network")["id"] for _ in range(8)]
    token = common.token(project.id)

    def post(network_id):
        body = {"ports": [{"network_id": network_id}] * 2}
        return common.http("POST", "/v2.0/ports", body, token=token).status

    with ThreadPoolExecutor(16) as pool:
        assert Counter(pool.map(post, network_ids * 2)) == {201: 5, 409: 11}
    assert project.used["port"] == len(project.api.list("port")) == 10


def test_addresses_on_anothers_network_are_limited_however_they_are_taken(common, public):
    project = Project(common, shared_ip=3)
    api, wish = project.api, {"subnet_id": common.api.get("network", public)["subnets"][0]}
    with over("shared_ip"):
        api.create("port", network_id=public, fixed_ips=[wish] * 4)
    port = api.create("port", network_id=public, fixed_ips=[wish] * 2)
    waiting = api.create("port", network_id=public, ip_allocation="deferred")
    bare = api.create("port", network_id=public, fixed_ips=[])
    for fields in ({}, {"ip_allocation": "deferred"}):
        with over("shared_ip"):
            api.create("port", fields, network_id=public)
    for each, count in ((port, 3), (bare, 1), (waiting, 2)):
        with over("shared_ip"):
            api.update("port", each["id"], fixed_ips=[wish] * count)
    api.update("port", waiting["id"], fixed_ips=[wish])
    own = common.network("10.0.0.0/24", client=api)
    api.create("port", network_id=own["id"], fixed_ips=[{"subnet_id": own["subnets"][0]}] * 9)
    assert project.used["shared_ip"] == 3
    api.update("port", port["id"], fixed_ips=[wish])
    api.delete("port", waiting["id"])
    assert project.used["shared_ip"] == 1


def test_a_full_project_does_not_stop_a_shared_network_from_gaining_slaac(common):
    project, network = Project(common, shared_ip=1), common.network("10.0.0.0/24", shared=True)
    port = project.api.create("port", network_id=network["id"])
    slaac = {"ip_version": 6, "ipv6_address_mode": "slaac", "ipv6_ra_mode": "slaac"}
    for cidr in ("fd00:1::/64", "fd00:2::/64"):
        common.api.create("subnet", slaac, network_id=network["id"], cidr=cidr)
    assert len(project.api.get("port", port["id"])["fixed_ips"]) == 3
    assert project.used["shared_ip"] == 1


def test_what_the_server_makes_for_itself_is_counted_but_not_refused(common):
    project = Project(common, port=1, security_group=0, security_group_rule=0)
    linux_host(common, "own-use")
    network, router = (
        common.network("10.0.0.0/24", client=project.api),
        project.api.create("router"),
    )
    common.port(network, "own-use", project_id=project.id)
    body = {"subnet_id": network["subnets"][0]}
    project.api.request("PUT", f"/routers/{router['id']}/add_router_interface", body, reply=dict)
    owners = sorted(port["device_owner"] for port in project.api.list("port"))
    assert owners == ["", "network:dhcp", "network:router_interface"]
    assert project.used.items() >= {"port": 3, "security_group": 1}.items()
    vif = {"network_id": network["id"], "host": "own-use", "instance": "web"}
    with over("port"):
        common.api.create("vif", vif, project_id=project.id)


def test_a_plugin_sets_itself_up_whatever_the_quotas(tmp_path):
    config = "[server]\nplugins = flat_dhcp\n[quotas]\nnetwork = 0\nrouter = 0\n"
    config += "[flat_dhcp]\nflat_interface = eth0\nfixed_range = 10.0.0.0/24"
    with Cloud(tmp_path, config) as cloud:
        (network,) = cloud.api.list("network")
        details = cloud.http("GET", f"/v2.0/quotas/{network['project_id']}/details").body
        assert details["quota"]["network"] == {"used": 1, "limit": 0, "reserved": 0}


@pytest.mark.parametrize(("line", "most"), [("", 2), ("network = 3", 3)])
def test_by_default_a_project_gets_only_a_share_of_a_small_range(tmp_path, line, most):
    with Cloud(tmp_path, f"[basic_vlan]\nvlan_ranges = a:1:4, b:1:5\n[quotas]\n{line}") as cloud:
        for _ in range(most):
            cloud.api.create("network")
        with over("network"):
            cloud.api.create("network")


def test_deleted_networks_cannot_hold_every_vlan_while_a_host_is_silent(common):
    project, host = Project(common, network=1), common.host("silent")
    for _ in range(2):
        network = project.api.create("network")
        common.api.delete("port", common.port(network, "silent")["id"])
        project.api.delete("network", network["id"])
    with pytest.raises(OverQuota, match="have not yet confirmed"):
        project.api.create("network")
    host.sync()
    assert project.api.create("network")


@pytest.mark.parametrize("limit", [-1, 2**31 - 1])
def test_no_limit_still_leaves_the_cap_on_rules(common, monkeypatch, limit):
    monkeypatch.setattr("quantum.model.quotas.MOST_RULES", 3)
    project = Project(common, security_group_rule=limit)
    project.api.create("security_group")
    with over("security_group_rule"):
        project.api.create("security_group")


def statements_of(request):
    """Those that it runs, and none of the server's background work."""
    own = ("read", "write")
    with statements(lambda _: threading.current_thread().name.startswith(own)) as seen:
        request()
    return [each for each in seen if each != "COMMIT"]


def test_a_ports_quota_costs_one_statement_that_counts_nothing_and_showing_it_three(common):
    api = Project(common).api
    network = common.network("10.0.0.0/24", client=api)
    port = api.create("port", network_id=network["id"])
    seen = statements_of(lambda: api.create("port", network_id=network["id"]))
    assert sum("quotas" in statement for statement in seen) == 1
    assert not any("count(" in each or "networks.id IN" in each for each in seen)
    assert len(statements_of(lambda: api.get("port", port["id"]))) == 3  # Token, port, addresses.


def test_a_project_does_not_wait_on_anothers_quota(tmp_path, postgres):
    url = postgres.new_database()
    with Cloud(tmp_path, f"[server]\ndatabase = {url}") as cloud:
        cloud.network(project_id="slow")
        with postgres.connect(make_url(url).database) as held, held.transaction():
            assert held.execute("SELECT used FROM quotas FOR UPDATE").fetchall() == [(1,)]
            assert cloud.network(project_id="quick")
