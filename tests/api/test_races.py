"""Many clients at once, through two server processes on one PostgreSQL."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantum.errors import ApiError
from quantum.model import Host
from quantum.model.hoststate import HostState, HostUpdate
from tests.support.servers import ServerProcess, addresses


@pytest.fixture(scope="module")
def apis(tmp_path_factory, postgres):
    folder, config = (
        tmp_path_factory.mktemp("two"),
        f"[server]\ndatabase = {postgres.new_database()}",
    )
    with ServerProcess(folder / "a", config) as a, ServerProcess(folder / "b", config) as b:
        yield a.api, b.api


def race(apis, count, request):
    """Each result, or the name of its error."""

    def one(number):
        try:
            return request(apis[number % 2], number)
        except ApiError as error:
            return type(error).__name__

    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(one, range(count)))


def outcomes(results):
    return Counter(result if isinstance(result, str) else "made" for result in results)


def with_subnet(api, cidr="10.0.0.0/16", **fields):
    network = api.create("network")
    api.create("subnet", fields, network_id=network["id"], cidr=cidr, ip_version=4)
    return network["id"]


def register(api, name):
    host = Host(name=name, hypervisor="a", switch="b", vif_type="tap", uplinks={"physnet1": "e"})
    api.request("PUT", f"/hosts/{name}", host, reply=object)


def test_200_networks_get_200_vlans(apis):
    made = race(apis, 200, lambda api, _: api.create("network"))
    assert outcomes(made) == {"made": 200}
    assert len({network["provider:segmentation_id"] for network in made}) == 200


def test_200_ports_get_200_macs_and_addresses(apis):
    network_id = with_subnet(apis[0])
    made = race(apis, 200, lambda api, _: api.create("port", network_id=network_id))
    assert outcomes(made) == {"made": 200}
    assert len({port["mac_address"] for port in made}) == 200
    assert len({addresses(port)[0] for port in made}) == 200


@pytest.mark.parametrize("room", [10, 1])
def test_a_small_pool_has_just_as_many_winners_as_addresses(apis, room):
    pools = [{"start": "10.0.0.10", "end": f"10.0.0.{9 + room}"}]
    network_id = with_subnet(apis[0], allocation_pools=pools)
    made = race(apis, 20, lambda api, _: api.create("port", network_id=network_id))
    assert outcomes(made) == {"made": room, "IpAddressGenerationFailure": 20 - room}
    assert len({addresses(port)[0] for port in made if isinstance(port, dict)}) == room


def test_a_port_that_races_its_subnet_is_answered_as_it_is_stored(apis):
    networks = [apis[0].create("network")["id"] for _ in range(10)]

    def step(api, number):
        on = {"network_id": networks[number // 2]}
        if number % 2:
            return api.create("subnet", on, cidr="10.0.0.0/24", ip_version=4)
        return api.create("port", on)

    made = race(apis, 20, step)
    assert outcomes(made) == {"made": 20}
    for port in made[::2]:
        assert (apis[1].get("port", port["id"]), port["ip_allocation"]) == (port, "immediate")


@pytest.mark.parametrize(
    ("kind", "fields", "error"),
    [
        ("network", {"provider:segmentation_id": 7}, "VlanIdInUse"),
        ("subnet", {"cidr": "10.9.0.0/24", "ip_version": 4}, "InvalidInput"),
        ("port", {"mac_address": "fa:16:3e:00:00:07"}, "MacAddressInUse"),
        ("port", {"fixed_ips": [{"ip_address": "10.0.0.7"}]}, "IpAddressAlreadyAllocated"),
    ],
)
def test_a_chosen_value_has_one_winner(apis, kind, fields, error):
    on = {} if kind == "network" else {"network_id": with_subnet(apis[0])}
    made = race(apis, 20, lambda api, _: api.create(kind, fields | on))
    assert outcomes(made) == {"made": 1, error: 19}


def test_one_revision_has_one_winner(apis):
    path, headers = (
        f"/networks/{apis[0].create('network')['id']}",
        {"If-Match": "revision_number=1"},
    )

    def rename(api, number):
        body = {"network": {"name": str(number)}}
        return api.request("PUT", path, body, headers=headers, reply=dict)

    assert outcomes(race(apis, 20, rename)) == {"made": 1, "RevisionNumberConstraintFailed": 19}


def test_a_port_that_races_its_hosts_registration_ends_up_bound(apis):
    network_id = apis[0].create("network")["id"]

    def step(api, number):
        host = f"racer{number // 2}"
        if number % 2:
            return register(api, host)
        return api.create("port", {"binding:host_id": host}, network_id=network_id)

    assert outcomes(race(apis, 60, step)) == {"made": 60}
    assert {p["binding:vif_type"] for p in apis[0].list("port", network_id=network_id)} == {"tap"}


def test_a_host_that_follows_the_log_through_churn_misses_nothing(apis):
    register(apis[0], "follower"), register(apis[0], "other")
    networks = [with_subnet(apis[0]) for _ in range(4)]
    state = HostState()

    def fetch(cursor, wait=0):
        query = {"cursor": cursor, "wait": wait}
        return apis[1].request("GET", "/hosts/follower/state", query=query, reply=HostUpdate)

    def churn(api, number):
        dice = random.Random(number)
        both = [
            {"network_id": id, "binding:host_id": "follower"} for id in dice.sample(networks, 2)
        ]
        for port in api.request("POST", "/ports", {"ports": both}, reply=dict)["ports"]:
            change = dice.choice([{"binding:host_id": "other"}, {"admin_state_up": False}, None])
            api.update("port", port["id"], change) if change else api.delete("port", port["id"])
        api.update("network", dice.choice(networks), mtu=1300 + number)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(race, apis, 60, churn)
        while not running.done():
            state = state.updated(fetch(state.cursor, wait=0.2))
    assert outcomes(running.result()) == {"made": 60}
    state = state.updated(fetch(state.cursor))
    assert state.ports
    assert state == HostState().updated(fetch(""))


def test_deleting_a_network_races_new_ports_safely(apis):
    networks = [with_subnet(apis[0]) for _ in range(20)]

    def step(api, number):
        id = networks[number // 2]
        return api.delete("network", id) if number % 2 else api.create("port", network_id=id)

    results = race(apis, 40, step)
    for created, deleted in zip(results[::2], results[1::2], strict=True):
        assert (created == "NetworkNotFound") == (deleted is None)
        assert (deleted == "NetworkInUse") == isinstance(created, dict)


def test_waiting_and_ordinary_ports_share_the_room_exactly(apis):
    network_id = with_subnet(apis[0], "10.0.0.0/28")

    def create(api, number):
        allocation = "deferred" if number % 3 else "immediate"
        return api.create("port", network_id=network_id, ip_allocation=allocation)

    made = race(apis, 40, create)
    assert outcomes(made) == {"made": 13, "IpAddressGenerationFailure": 27}
    ports = [port for port in made if isinstance(port, dict)]
    register(apis[0], "binder")

    def bind_or_barge_in(api, number):
        if number % 3 == 2:
            return api.create("port", network_id=network_id)
        return api.update("port", ports[number // 3]["id"], {"binding:host_id": "binder"})

    bound = race(apis, 39, bind_or_barge_in)
    assert outcomes(bound) == {"made": 26, "IpAddressGenerationFailure": 13}
    assert len({tuple(addresses(port)) for port in bound if isinstance(port, dict)}) == 13


def test_a_pool_gives_each_prefix_once(apis):
    pool = apis[0].create("subnetpool", prefixes=["10.0.0.0/21"], default_prefixlen=24)

    def take(api, _):
        network_id = api.create("network")["id"]
        return api.create("subnet", network_id=network_id, subnetpool_id=pool["id"], ip_version=4)

    made = race(apis, 12, take)
    assert outcomes(made) == {"made": 8, "SubnetAllocationError": 4}
    subnets = [subnet for subnet in made if isinstance(subnet, dict)]
    assert len({subnet["cidr"] for subnet in subnets}) == 8
    race(apis, 8, lambda api, number: api.delete("network", subnets[number]["network_id"]))
    apis[0].update("subnetpool", pool["id"], default_prefixlen=21)
    assert take(apis[0], 0)["cidr"] == "10.0.0.0/21"


@pytest.mark.parametrize(
    ("kind", "fields", "error"),
    [
        ("network", {"router:external": True}, "DefaultExternalNetworkExists"),
        ("subnetpool", {"prefixes": ["10.0.0.0/8"]}, "InvalidInput"),
    ],
)
def test_a_default_has_one_winner(apis, kind, fields, error):
    made = race(apis, 10, lambda api, _: api.create(kind, fields, is_default=True))
    assert outcomes(made) == {"made": 1, error: 9}


def test_a_quota_is_exact_across_servers(apis):
    apis[0].update("quota", "few", router=5)
    made = race(apis, 32, lambda api, _: api.create("router", project_id="few"))
    assert outcomes(made) == {"made": 5, "OverQuota": 27}


def test_the_counts_are_right_after_all_these_races(apis):
    assert apis[0].list("security_group")  # The first listing makes the default one.
    details = apis[0].request("GET", "/quotas/admin/details", reply=dict)["quota"]
    for kind in details.keys() - {"shared_ip", "rbac_policy"}:
        assert details[kind]["used"] == len(apis[1].list(kind, project_id="admin", fields="id"))
