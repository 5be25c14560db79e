"""What hosts are told of groups, and what bindings say of filters."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantum.model.filters import Member
from tests.support.protocol import linux_host, orders
from tests.support.routing import (
    SINGLE,
    Pretender,
    new_floating,
    new_router,
    public,
    refusal,
    standing,
)
from tests.support.servers import addresses
from tests.support.statements import statements


def let_in(api, group, remote):
    fields = {"security_group_id": group, "remote_group_id": remote}
    return api.create("security_group_rule", fields, direction="ingress")["id"]


def test_a_host_hears_only_of_the_groups_that_concern_it(cloud):
    api, network = cloud.api, cloud.network("10.0.0.0/22")
    user, namer, bystander = (Pretender(cloud, f"host{n}", port_filter=True) for n in (1, 2, 3))
    web, db, other = (api.create("security_group")["id"] for _ in range(3))
    rule = let_in(api, db, web)
    first = cloud.port(network, "host1", security_groups=[web])
    cloud.port(network, "host2", security_groups=[db])
    cloud.port(network, "host3", security_groups=[other])
    many = [{"network_id": network["id"], "security_groups": [web]}] * 100
    api.request("POST", "/ports", {"ports": many}, reply=dict)
    assert ([*user.state.groups], len(user.state.members)) == ([web], 0)
    assert ([*namer.state.groups], len(namer.state.members)) == ([db], 101)
    bystander.catch_up()

    pairs = [{"ip_address": each} for each in ("0.0.0.0/0", "10.9.0.1/16", "fd00::1")]
    with statements() as run:
        port = cloud.port(network, security_groups=[web], allowed_address_pairs=pairs[:2])
    assert len([each for each in run if "group_members" in each or "security_groups." in each]) == 2
    api.update("port", port["id"], allowed_address_pairs=pairs)
    update = namer.catch_up()
    prefixes = (f"{addresses(port)[0]}/32", "10.9.0.0/16", "fd00::1/128")
    assert update.members == (Member(group_id=web, port_id=port["id"], prefixes=prefixes),)
    assert not (update.groups)
    assert not (update.renewed_members)
    assert not (update.ports)
    assert not (user.catch_up().names_anything)
    assert not (bystander.catch_up().names_anything)

    api.delete("port", first["id"])
    assert namer.catch_up().removed_members == ((web, first["id"]),)
    assert not user.state.groups
    api.delete("security_group_rule", rule)
    assert not namer.state.members


def test_changes_add_up_to_the_whole_state(cloud):
    api, network, dice = cloud.api, cloud.network("10.0.0.0/24"), random.Random(6)
    hosts = [Pretender(cloud, name, port_filter=True) for name in ("host1", "host2")]
    groups = [api.create("security_group")["id"] for _ in range(3)]
    ports, rules = [], {}

    def some(*fields):
        choices = {
            "security_groups": dice.sample(groups, dice.randint(0, 2)),
            "binding:host_id": dice.choice(["", "host1", "host2"]),
            "allowed_address_pairs": [{"ip_address": f"10.1.0.{dice.randint(1, 3)}"}],
        }
        return {key: choices[key] for key in fields or dice.sample([*choices], dice.randint(1, 3))}

    for _ in range(70):
        act, pair = dice.random(), (dice.choice(groups), dice.choice(groups))
        if act < 0.25 and pair in rules:
            api.delete("security_group_rule", rules.pop(pair))
        elif act < 0.25:
            rules[pair] = let_in(api, *pair)
        elif len(ports) < 3:
            fields = some("security_groups", "binding:host_id")
            ports.append(api.create("port", fields, network_id=network["id"])["id"])
        elif act < 0.4:
            api.delete("port", ports.pop(dice.randrange(3)))
        else:
            api.update("port", dice.choice(ports), some())
        if dice.random() < 0.6:
            state = dice.choice(hosts).state
            used = {id for port in state.ports.values() for id in port.security_groups}
            named = {remote for group, remote in rules if group in used}
            keys = {(g, p["id"]) for p in api.list("port") for g in p["security_groups"]}
            assert state.groups.keys() == used
            assert set(state.members) == {key for key in keys if key[0] in named}


def test_a_host_keeps_a_group_while_ports_of_several_networks_come_and_go(cloud):
    host = Pretender(cloud, "host1", port_filter=True)

    def churn(network):
        for _ in range(5):
            cloud.api.delete("port", cloud.port(network, "host1")["id"])
        return cloud.port(network, "host1")

    with ThreadPoolExecutor(4) as pool:
        ports = list(pool.map(churn, [cloud.network() for _ in range(4)]))
    for port in ports:
        assert [*host.state.groups] == port["security_groups"]
        cloud.api.delete("port", port["id"])
    assert not host.state.groups


@pytest.mark.parametrize("config", ["", "require_port_filter = true"])
def test_a_binding_says_whether_its_host_filters(cloud, config):
    api, network = cloud.api, cloud.network()
    linux_host(cloud, "host1", port_filter=True), linux_host(cloud, "esx1", runs_services=False)
    assert cloud.port(network, "host1")["binding:vif_details"]["port_filter"] is True
    bare = cloud.port(network, "esx1", port_security_enabled=False, project_id="blue")
    assert bare["binding:vif_details"]["port_filter"] is False
    port = cloud.port(network, "esx1")
    if not config:
        assert port["binding:vif_details"]["port_filter"] is False
        return
    assert port["binding:vif_type"] == "binding_failed"
    assert "require_port_filter" in port["status_reason"]
    assert refusal(api.update, "port", bare["id"], port_security_enabled=True) == "PortBindingError"
    api.update("network", network["id"], shared=True)
    path, secured = f"/v2.0/ports/{bare['id']}", {"port": {"port_security_enabled": True}}
    assert "esx1" in cloud.http("PUT", path, secured).message
    told = cloud.http("PUT", path, secured, token=cloud.token("blue"))
    assert told.error == (409, "PortBindingError")
    assert "esx1" not in told.message
    port = api.update("port", port["id"], port_security_enabled=False, security_groups=[])
    assert port["binding:vif_type"] == "tap"


def test_a_plug_gives_its_port_the_groups(cloud):
    api, network = cloud.api, cloud.network("10.0.0.0/24")
    host = Pretender(cloud, "host1", port_filter=True)
    web = api.create("security_group")["id"]
    vif = {"instance": "vm", "host": "host1", "security_groups": [web], "timeout": 0}
    taken = {"vif": {**vif, "port_id": cloud.port(network)["id"]}}
    assert cloud.http("POST", "/v2.0/vifs", taken).error == (400, "InvalidInput")
    cloud.http("POST", "/v2.0/vifs", {"vif": {**vif, "network_id": network["id"]}})
    orders(cloud, "host1", "unplug")
    assert [each["security_groups"] for each in api.list("vif")] == [[web]]
    assert [*host.state.groups] == [web]


@pytest.mark.parametrize("mode", [{}, SINGLE])
def test_a_floating_ip_for_a_virtual_address_says_when_it_cannot_work(cloud, mode):
    api, network, outside = cloud.api, cloud.network("10.0.0.0/24"), public(cloud)
    central = Pretender(cloud, "net1", network_host=True)
    linux_host(cloud, "host1")
    new_router(api, outside, network, **mode)
    virtual = cloud.port(network)
    floating = new_floating(api, outside, virtual)
    pairs = [{"ip_address": addresses(virtual)[0]}]
    cloud.port(network, "net1", allowed_address_pairs=pairs)
    central.says()
    assert standing(api, "floatingip", floating) == ("ACTIVE", "")

    holder = cloud.port(network, "host1", allowed_address_pairs=pairs)
    status, reason = standing(api, "floatingip", floating)
    assert (status, "not distributed" in reason) == (("ACTIVE", False) if mode else ("DOWN", True))
    api.update("port", holder["id"], allowed_address_pairs=[])
    assert standing(api, "floatingip", floating) == ("ACTIVE", "")
