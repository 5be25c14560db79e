"""Security groups, their rules, and ports' security, as the API shows them."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantum import errors
from quantum.client import Client
from tests.support.routing import attach, new_router, refusal

VIP = {"ip_address": "10.0.0.200"}


@pytest.fixture
def project(common):
    """Gives a member of a new project."""

    def new(role="member", name=None):
        name = name or uuid.uuid4().hex
        client = Client(common.api.url, common.token(name, role))
        clients.append(client)
        client.project_id = name
        return client

    clients = []
    yield new
    for client in clients:
        client.close()


def add_rule(api, group, **fields):
    fields = {"direction": "ingress", "security_group_id": group["id"], **fields}
    return api.create("security_group_rule", fields)


def tcp(low, high, **more):
    return {"protocol": "tcp", "port_range_min": low, "port_range_max": high, **more}


def outline(group):
    rules = group["security_group_rules"]
    return sorted((r["direction"], r["ethertype"], r["remote_group_id"]) for r in rules)


def test_a_project_has_a_default_group_which_its_ports_get(common, project):
    api = project()
    [default] = project("reader", api.project_id).list("security_group")
    assert (default["name"], default["stateful"], default["shared"]) == ("default", True, False)
    egress = [("egress", "IPv4", None), ("egress", "IPv6", None)]
    own = [("ingress", "IPv4", default["id"]), ("ingress", "IPv6", default["id"])]
    assert outline(default) == egress + own
    web = api.create("security_group", name="web")
    assert outline(web) == egress

    network = common.network(client=api)
    given = [{}, {"security_groups": []}, {"security_groups": [web["id"]]}]
    ports = [api.create("port", each, network_id=network["id"]) for each in given]
    assert [port["security_groups"] for port in ports] == [[default["id"]], [], [web["id"]]]
    assert all(port["port_security_enabled"] for port in ports)
    assert api.list("port", security_groups=web["id"]) == [ports[2]]

    update = api.update
    twice = [web["id"]] * 2
    assert refusal(update, "port", ports[0]["id"], security_groups=twice) == "HTTPBadRequest"
    assert refusal(api.create, "security_group", name="Default").endswith("DefaultAlreadyExists")
    assert refusal(update, "security_group", web["id"], name="default").endswith("AlreadyExists")
    assert refusal(update, "security_group", default["id"], name="x").endswith("UpdateDefault")
    assert refusal(api.delete, "security_group", default["id"]).endswith("CannotRemoveDefault")
    assert refusal(api.create, "security_group", stateful=False) == "InvalidInput"
    assert refusal(update, "security_group", web["id"], stateful=False) == "InvalidInput"
    assert update("security_group", web["id"], stateful=True) == web
    assert api.list("security_group", stateful=False) == []


def test_the_default_group_is_made_once_under_a_race(common, project):
    name = uuid.uuid4().hex
    clients = [project(name=name) for _ in range(8)]
    networks = [common.network(client=clients[0]) for _ in range(4)]

    def first_need(n):
        if n % 2:
            return clients[n].list("security_group")[0]["id"]
        return clients[n].create("port", network_id=networks[n // 2]["id"])["security_groups"][0]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(first_need, range(8)))) == 1
    assert len(clients[0].list("security_group_rule")) == 4


def test_a_group_is_deleted_or_taken_but_never_both(common, project):
    api = project()
    others = [project(name=api.project_id) for _ in range(2)]
    network, keeper = common.network(client=api), api.create("security_group")

    def worked(call, *arguments, **fields):
        try:
            call(*arguments, **fields)
        except (errors.SecurityGroupInUse, errors.SecurityGroupNotFound):
            return False
        return True

    with ThreadPoolExecutor(3) as pool:
        for _ in range(12):
            id = api.create("security_group")["id"]
            port = {"network_id": network["id"], "security_groups": [id]}
            taken = pool.submit(worked, others[0].create, "port", port)
            named = pool.submit(worked, add_rule, others[1], keeper, remote_group_id=id)
            deleted = pool.submit(worked, api.delete, "security_group", id).result()
            assert taken.result() != deleted
            assert named.result() or deleted
            assert bool(api.list("security_group_rule", remote_group_id=id)) != deleted


def test_rules_come_back_as_written_and_revise_their_group(project):
    api = project()
    web, db = api.create("security_group"), api.create("security_group")
    ssh = add_rule(api, web, **tcp("22", 22, protocol="TCP", remote_ip_prefix="10.1.2.3/8"))
    shown = ("protocol", "port_range_min", "remote_ip_prefix", "normalized_cidr", "ethertype")
    assert [ssh[key] for key in shown] == ["tcp", 22, "10.1.2.3/8", "10.0.0.0/8", "IPv4"]
    assert add_rule(api, web, protocol=17, remote_ip_prefix="")["protocol"] == "17"
    assert add_rule(api, web, protocol="icmp", ethertype="ipv6")["protocol"] == "ipv6-icmp"
    from_db = add_rule(api, web, remote_group_id=db["id"], protocol="any")
    api.request("PUT", f"/security-group-rules/{ssh['id']}/tags/a", reply=object)
    assert [rule["id"] for rule in api.list("security_group_rule", tags="a")] == [ssh["id"]]
    assert api.get("security_group", web["id"])["revision_number"] == 5

    api.delete("security_group", db["id"])
    assert refusal(api.get, "security_group_rule", from_db["id"]) == "SecurityGroupRuleNotFound"
    api.delete("security_group_rule", ssh["id"])
    now = api.get("security_group", web["id"])
    assert (now["revision_number"], len(now["security_group_rules"])) == (7, 4)
    api.delete("security_group", web["id"])
    assert api.list("security_group_rule", security_group_id=web["id"]) == []


def test_a_bad_rule_is_refused_with_neutrons_type(project):
    api = project()
    group = api.create("security_group")
    add_rule(api, group, protocol="tcp")
    remote = {"remote_group_id": group["id"]}
    cases = [
        ("RuleExists", {"protocol": 6}),
        ("RuleExists", tcp(1, 65535, remote_ip_prefix="0.0.0.0/0")),
        ("RuleExists", {"direction": "egress", "protocol": "0"}),
        *(("RuleInvalidProtocol", {"protocol": p}) for p in ("tpc", 256, -1, True, [], 6.0)),
        ("RuleInvalidProtocol", {"protocol": "ipv6-frag", "ethertype": "IPv6"}),
        ("RuleInvalidProtocol", {"protocol": "ah", "ethertype": "IPv6"}),
        ("RuleInvalidEtherType", {"ethertype": "ARP"}),
        ("EthertypeConflictWithProtocol", {"protocol": "ipv6-icmp"}),
        ("ProtocolRequiredWithPorts", tcp(1, 2, protocol=None)),
        *(("InvalidPortValue", tcp(*ends)) for ends in ((0, 5), (-16, 80), (80, 65536), ("x", 1))),
        *(("InvalidPortRange", tcp(*ends)) for ends in ((80, 79), (None, 6), (6, None))),
        *(("InvalidProtocolForPort", tcp(1, 2, protocol=p)) for p in ("gre", "dccp")),
        ("InvalidIcmpValue", tcp(1, 256, protocol="icmp")),
        ("MissingIcmpType", tcp(None, 0, protocol="icmp")),
        ("RuleParameterConflict", {"remote_ip_prefix": "::/0"}),
        ("MultipleRemoteEntites", {"remote_ip_prefix": "10.0.0.0/8", **remote}),
        ("NotFound", {"remote_group_id": "nonsense"}),
        ("NotFound", {"security_group_id": str(uuid.uuid4())}),
    ]
    for kind, fields in cases:
        assert refusal(add_rule, api, group, **fields) == f"SecurityGroup{kind}", fields
    for prefix in ("192.168.1./24", "192.168.1.1/33", "256", 256, "fe80::1%eth0"):
        assert refusal(add_rule, api, group, remote_ip_prefix=prefix) == "InvalidInput"
    assert refusal(add_rule, api, group, remote_address_group_id=group["id"]) == "InvalidInput"
    assert len(api.get("security_group", group["id"])["security_group_rules"]) == 3


@pytest.mark.parametrize("config", ["[quotas]\nsecurity_group_rule = 7"])
def test_a_bulk_of_rules_is_all_or_nothing_and_a_project_has_a_limit(cloud, config):
    api = cloud.api
    first, second = (api.create("security_group")["id"] for _ in range(2))

    def post(group_id, *ports):
        base = {"security_group_id": group_id, "direction": "ingress"}
        body = {"security_group_rules": [base | tcp(port, port) for port in ports]}
        return api.request("POST", "/security-group-rules", body, reply=dict)

    assert refusal(post, first, 1, 2, 1) == "DuplicateSecurityGroupRuleInPost"
    assert refusal(post, first, 1, 2, 3, 4) == "OverQuota"
    assert len(post(first, 1, 2)["security_group_rules"]) == 2
    assert refusal(api.create, "security_group") == "OverQuota"
    post(second, 1)
    assert refusal(post, second, 2) == "OverQuota"
    assert api.create("security_group", project_id="another")
    assert cloud.port(cloud.network())["security_groups"]


def test_no_project_names_anothers_group(common, project):
    api, other = project(), project()
    theirs, ours = other.create("security_group"), api.create("security_group")
    network = common.network(client=api)
    port = api.create("port", network_id=network["id"])
    named = {"security_groups": [theirs["id"]]}
    for caller in (api, common.api):
        new = {"network_id": network["id"], "project_id": api.project_id, **named}
        assert refusal(caller.create, "port", new) == "SecurityGroupNotFound"
        assert refusal(caller.update, "port", port["id"], named) == "SecurityGroupNotFound"
        remote = {"remote_group_id": theirs["id"]}
        assert refusal(add_rule, caller, ours, **remote) == "SecurityGroupNotFound"
    assert refusal(add_rule, api, theirs) == "SecurityGroupNotFound"
    assert refusal(api.delete, "security_group", theirs["id"]) == "SecurityGroupNotFound"
    assert api.list("security_group", project_id=other.project_id) == []
    assert api.list("security_group_rule", security_group_id=theirs["id"]) == []
    assert add_rule(common.api, theirs)["project_id"] == other.project_id


def test_port_security_goes_with_groups_and_pairs(common, project):
    api = project()
    network, group = common.network("10.0.0.0/24", client=api), api.create("security_group")
    off, groups = {"port_security_enabled": False}, {"security_groups": [group["id"]]}
    pairs = {"allowed_address_pairs": [VIP, {"ip_address": "10.9.0.0/16"}]}

    def create(**fields):
        return api.create("port", fields, network_id=network["id"])

    assert refusal(create, **off, **groups) == "PortSecurityAndIPRequiredForSecurityGroups"
    assert refusal(create, **off, **pairs) == "AddressPairAndPortSecurityRequired"
    for kind, given in [
        ("DuplicateAddressPairInRequest", [VIP, VIP]),
        ("AllowedAddressPairsMissingIP", [{"mac_address": "02:00:00:00:00:01"}]),
        ("HTTPBadRequest", [{"ip_address": "224.0.0.18"}]),
        ("HTTPBadRequest", [VIP | {"mac_address": "01:00:5e:00:00:12"}]),
        ("HTTPBadRequest", [{"ip_address": f"10.0.0.{n}"} for n in range(33)]),
    ]:
        assert refusal(create, allowed_address_pairs=given) == kind
    port = create(**groups, **pairs)
    assert port["allowed_address_pairs"][0] == VIP | {"mac_address": port["mac_address"]}
    port = common.api.update("port", port["id"], mac_address=None)
    assert {pair["mac_address"] for pair in port["allowed_address_pairs"]} == {port["mac_address"]}

    assert refusal(api.delete, "security_group", group["id"]) == "SecurityGroupInUse"
    off["allowed_address_pairs"] = None
    assert refusal(api.update, "port", port["id"], off) == "PortSecurityPortHasSecurityGroup"
    assert not api.update("port", port["id"], off, security_groups=[])["port_security_enabled"]
    api.delete("security_group", group["id"])

    api.update("network", network["id"], port_security_enabled=False)
    assert (create()["port_security_enabled"], create()["security_groups"]) == (False, [])
    assert create(port_security_enabled=True)["security_groups"]


def test_on_anothers_network_a_member_can_loosen_nothing(common, project):
    api, network = project(), common.network("10.0.0.0/24", shared=True)
    port = api.create("port", network_id=network["id"], security_groups=[])
    for fields in (
        {"port_security_enabled": False},
        {"allowed_address_pairs": [VIP]},
        {"mac_address": "02:00:00:00:00:01"},
        {"fixed_ips": [VIP]},
        {"device_owner": "network:dhcp"},
    ):
        assert refusal(api.create, "port", fields, network_id=network["id"]).startswith("Policy")
        assert refusal(api.update, "port", port["id"], fields).startswith("Policy")
    assert refusal(api.update, "network", network["id"], port_security_enabled=False)

    common.api.update("port", port["id"], allowed_address_pairs=[VIP])
    assert api.update("port", port["id"], allowed_address_pairs=[VIP])["allowed_address_pairs"]
    assert api.update("port", port["id"], allowed_address_pairs=[])["allowed_address_pairs"] == []


def test_a_services_port_has_no_security(common, project):
    api = project()
    network, group = common.network("10.0.0.0/24", client=api), api.create("security_group")
    port = api.create("port", network_id=network["id"], security_groups=[group["id"]])
    attach(api, new_router(api), port_id=port["id"])
    for each in (api.get("port", port["id"]), common.port(network, device_owner="network:x")):
        assert (each["port_security_enabled"], each["security_groups"]) == (False, [])
        assert refusal(common.api.update, "port", each["id"], port_security_enabled=True)
    api.delete("security_group", group["id"])


def test_a_groups_owner_sees_and_removes_a_rule_that_an_admin_keeps_in_it(common, project):
    api = project()
    group, theirs = api.create("security_group"), common.api.create("security_group")
    rule = add_rule(common.api, group, project_id="admin", remote_group_id=group["id"])
    assert rule["project_id"] == "admin"
    assert rule in api.list("security_group_rule")
    assert rule not in project().list("security_group_rule")
    foreign = {"project_id": "admin", "remote_group_id": theirs["id"]}
    assert refusal(add_rule, common.api, group, **foreign) == "SecurityGroupNotFound"
    api.delete("security_group_rule", rule["id"])
    assert rule not in common.api.list("security_group_rule")


def test_ipv6_in_ipv4_is_allowed_by_its_number_alone(project):
    api = project()
    group = api.create("security_group")
    assert refusal(add_rule, api, group, protocol="ipv6-encap").endswith("ConflictWithProtocol")
    assert add_rule(api, group, protocol=41)["protocol"] == "41"
