import random
from ipaddress import ip_network

import pytest

from quantum.errors import (
    BadRequest,
    IllegalSubnetPoolPrefixUpdate,
    InvalidInput,
    NetworkSubnetPoolAffinityError,
    PolicyNotAuthorized,
    SubnetAllocationError,
    SubnetPoolDeleteError,
    SubnetPoolNotFound,
    SubnetPoolQuotaExceeded,
)


def make(cloud, *prefixes, **fields):
    return cloud.api.create("subnetpool", fields, name="p", prefixes=prefixes)


def take(api, pool, network=None, **fields):
    network = network or api.create("network")
    source = {"subnetpool_id": pool["id"], "ip_version": pool["ip_version"]}
    return api.create("subnet", source | fields, network_id=network["id"])


def test_a_pool_has_neutrons_shape(common):
    pool = make(common, "10.1.0.0/16", "10.0.0.0/16", "10.1.2.0/24", default_prefixlen="24")
    assert pool == {
        **{key: pool[key] for key in ("id", "created_at", "updated_at")},
        "name": "p",
        "description": "",
        "project_id": "admin",
        "tenant_id": "admin",
        "prefixes": ["10.0.0.0/15"],
        "ip_version": 4,
        "min_prefixlen": "8",
        "default_prefixlen": "24",
        "max_prefixlen": "32",
        "default_quota": None,
        "shared": False,
        "is_default": False,
        "address_scope_id": None,
        "tags": [],
        "revision_number": 1,
    }
    order = {"sort_key": "default_quota", "sort_dir": "asc"}
    assert common.api.list("subnetpool", order, default_prefixlen=24, id=pool["id"]) == [pool]
    assert common.http("PUT", f"/v2.0/subnetpools/{pool['id']}/tags/a").status == 201
    changed = common.api.update("subnetpool", pool["id"], name="q")
    assert (changed["name"], changed["tags"], changed["revision_number"]) == ("q", ["a"], 3)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"prefixes": []}, "EmptySubnetPoolPrefixList"),
        ({"prefixes": ["10.0.0.0/8", "fd00::/48"]}, "PrefixVersionMismatch"),
        ({"prefixes": ["0.0.0.0/1"]}, "InvalidInput"),
        ({"prefixes": ["10.0.0.0"]}, "HTTPBadRequest"),
        ({"min_prefixlen": 24, "default_prefixlen": 16}, "IllegalSubnetPoolPrefixBounds"),
        ({"default_prefixlen": 26, "max_prefixlen": 24}, "IllegalSubnetPoolPrefixBounds"),
        ({"max_prefixlen": 33}, "IllegalSubnetPoolPrefixBounds"),
        ({"default_quota": -1}, "InvalidInput"),
    ],
)
def test_a_bad_pool_is_refused(common, fields, error):
    body = {"subnetpool": {"prefixes": ["10.0.0.0/8"], **fields}}
    assert common.http("POST", "/v2.0/subnetpools", body).error == (400, error)


def test_a_bad_request_for_a_subnet_is_refused(common):
    pool = make(common, "10.0.0.0/16", min_prefixlen=20, max_prefixlen=28)
    on = {"network_id": common.network()["id"], "ip_version": 4, "subnetpool_id": pool["id"]}
    for fields, error in [
        ({"prefixlen": 19}, (400, "MinPrefixSubnetAllocationError")),
        ({"prefixlen": 0}, (400, "MinPrefixSubnetAllocationError")),
        ({"cidr": "10.0.0.0/29"}, (400, "MaxPrefixSubnetAllocationError")),
        ({"cidr": "10.1.0.0/24"}, (409, "SubnetAllocationError")),
        ({"cidr": "10.0.0.0/24", "prefixlen": 24}, (400, "BadRequest")),
        ({"allocation_pools": []}, (400, "BadRequest")),
        ({"use_default_subnetpool": True}, (400, "BadRequest")),
        ({"ip_version": 6}, (400, "BadRequest")),
        ({"subnetpool_id": None}, (400, "BadRequest")),
        ({"subnetpool_id": on["network_id"]}, (404, "SubnetPoolNotFound")),
        ({"gateway_ip": "10.0.0.0", "cidr": "10.0.0.0/24"}, (400, "InvalidInput")),
        ({"gateway_ip": "10.0.200.1"}, (400, "BadRequest")),
    ]:
        assert common.http("POST", "/v2.0/subnets", {"subnet": on | fields}).error == error, fields
    subnet = common.api.create("subnet", on)
    assert (subnet["cidr"], subnet["subnetpool_id"]) == ("10.0.0.0/20", pool["id"])
    assert not subnet.keys() & {"prefixlen", "use_default_subnetpool"}
    with pytest.raises(NetworkSubnetPoolAffinityError):
        common.api.create("subnet", on, subnetpool_id=None, cidr="10.9.0.0/24")


def test_a_pool_grows_and_is_deleted_only_when_unused(common):
    api, pool = common.api, make(common, "10.0.0.0/24", default_prefixlen=25)
    first = take(api, pool)
    with pytest.raises(SubnetAllocationError):
        take(api, pool, prefixlen=24)
    with pytest.raises(IllegalSubnetPoolPrefixUpdate):
        api.update("subnetpool", pool["id"], prefixes=["10.0.0.0/25", "10.0.1.0/24"])
    api.update("subnetpool", pool["id"], prefixes=["10.0.0.0/24", "10.0.1.0/24"])
    others = [take(api, pool, prefixlen=length) for length in (24, 25)]
    assert [subnet["cidr"] for subnet in others] == ["10.0.1.0/24", "10.0.0.128/25"]
    with pytest.raises(SubnetPoolDeleteError):
        api.delete("subnetpool", pool["id"])
    for subnet in (first, *others):
        api.delete("network", subnet["network_id"])
    api.delete("subnet", take(api, pool, prefixlen=23)["id"])
    api.delete("subnetpool", pool["id"])


def test_a_request_fails_only_if_no_such_block_is_free(common):
    whole, dice, held = ip_network("10.0.0.0/25"), random.Random(1), {}
    api, pool, network = common.api, make(common, str(whole)), common.network()
    for _ in range(60):
        if held and dice.random() < 0.4:
            api.delete("subnet", held.pop(dice.choice(sorted(held))))
            continue
        blocks = [*whole.subnets(new_prefix=dice.randint(26, 30))]
        named = dice.random() < 0.5 and dice.choice(blocks)
        fields = {"cidr": str(named)} if named else {"prefixlen": blocks[0].prefixlen}
        free = [b for b in ([named] if named else blocks) if not any(map(b.overlaps, held))]
        try:
            subnet = take(api, pool, network, **fields)
        except SubnetAllocationError:
            assert not free
        else:
            assert ip_network(subnet["cidr"]) in free
            held[ip_network(subnet["cidr"])] = subnet["id"]
    api.delete("network", network["id"])
    assert take(api, pool, prefixlen=25)["cidr"] == str(whole)


def test_each_project_has_its_own_quota(common):
    blue, red = common.client("blue"), common.client("red")
    for prefix, length, quota in [("10.0.0.0/16", 24, 512), ("fd00::/48", 64, 2)]:
        pool = make(common, prefix, shared=True, default_prefixlen=length, default_quota=quota)
        subnets = [take(blue, pool), take(blue, pool), take(red, pool)]
        with pytest.raises(SubnetPoolQuotaExceeded):
            take(blue, pool, prefixlen=length + 4)
        blue.delete("subnet", subnets[0]["id"])
        assert take(blue, pool)["cidr"] == subnets[0]["cidr"]


def test_a_project_reaches_only_its_own_pools_and_shared_ones(common):
    blue, red = common.client("blue"), common.client("red")
    own = blue.create("subnetpool", name="own", prefixes=["10.0.0.0/8"])
    for request in (lambda: red.get("subnetpool", own["id"]), lambda: take(red, own)):
        with pytest.raises(SubnetPoolNotFound):
            request()
    shared = make(common, "10.0.0.0/8", shared=True)
    for request in (
        lambda: blue.update("subnetpool", shared["id"], name="mine"),
        lambda: blue.update("subnetpool", own["id"], is_default=True),
        lambda: blue.create("subnetpool", prefixes=["10.0.0.0/8"], shared=True),
    ):
        with pytest.raises(PolicyNotAuthorized):
            request()


def test_there_is_one_default_for_each_ip_version(common):
    blue = common.client("blue")
    asked = {"network_id": blue.create("network")["id"], "use_default_subnetpool": True}
    hidden = make(common, "10.9.0.0/16", is_default=True, default_prefixlen=26)
    for version in (4, 6):
        with pytest.raises(BadRequest, match=f"No default subnetpool found for IPv{version}"):
            blue.create("subnet", asked, ip_version=version)
    four = make(common, "10.8.0.0/16", shared=True, default_prefixlen=26)
    with pytest.raises(InvalidInput, match=hidden["id"]):
        common.api.update("subnetpool", four["id"], is_default=True)
    common.api.delete("subnetpool", hidden["id"])
    common.api.update("subnetpool", four["id"], is_default=True)
    make(common, "fd00:8::/48", shared=True, is_default=True)
    made = [blue.create("subnet", asked, ip_version=version) for version in (4, 6)]
    assert [(subnet["cidr"], subnet["gateway_ip"]) for subnet in made] == [
        ("10.8.0.0/26", "10.8.0.1"),
        ("fd00:8::/64", "fd00:8::1"),
    ]


def onboard(cloud, pool, network, token=None):
    path = f"/v2.0/subnetpools/{pool['id']}/onboard_network_subnets"
    return cloud.http("PUT", path, {"network_id": network["id"]}, token=token)


def test_a_networks_subnets_move_into_a_pool_and_on_to_another(common):
    api, network = common.api, common.network("10.0.0.0/24", "10.9.0.0/24", "fd00::/64")
    first, second = (make(common, "10.0.0.0/23", default_prefixlen=24) for _ in range(2))
    moved = onboard(common, first, network).body
    assert [each["cidr"] for each in moved] == ["10.0.0.0/24", "10.9.0.0/24"]
    assert api.get("subnetpool", first["id"])["prefixes"] == ["10.0.0.0/23", "10.9.0.0/24"]
    assert take(api, first)["cidr"] == "10.0.1.0/24"
    assert onboard(common, first, network).body == []

    assert onboard(common, second, network).body == moved
    pools = [api.get("subnet", id)["subnetpool_id"] for id in network["subnets"]]
    assert pools == [second["id"], second["id"], None]
    assert take(api, first, cidr="10.0.0.0/24")["cidr"] == "10.0.0.0/24"


def test_onboarding_is_all_or_nothing_and_for_owners(common):
    pool, small = (
        make(common, "10.0.0.0/16", shared=True),
        make(common, "10.0.0.0/8", default_quota=256),
    )
    take(common.api, pool, cidr="10.0.0.0/25")
    network = common.network("10.9.0.0/24", "10.0.0.0/24", shared=True)
    assert onboard(common, pool, network).error == (400, "IllegalSubnetPoolUpdate")
    assert onboard(common, small, network).error == (409, "SubnetPoolQuotaExceeded")
    assert common.api.get("subnetpool", pool["id"]) == pool
    assert not any(common.api.get("subnet", id)["subnetpool_id"] for id in network["subnets"])
    member, own = common.token("blue"), make(common, "10.0.0.0/8", project_id="blue")
    assert onboard(common, own, network, member).status == 403
    assert onboard(common, pool, common.network(project_id="blue"), member).status == 403


def test_only_its_owner_takes_a_subnet_out_of_a_pool(common):
    """Or a member could keep a prefix that the pool then gives to another, and ask for more."""
    api, member = common.client("green"), common.token("green")
    shared = make(common, "fd77::/48", shared=True, default_quota=1)
    first, second = (make(common, "fd78::/48", project_id="green") for _ in range(2))
    network = api.create("network")
    subnet = take(api, shared, network)
    assert onboard(common, first, network, member).error == (403, "PolicyNotAuthorized")
    assert api.get("subnet", subnet["id"]) == subnet
    with pytest.raises(SubnetPoolQuotaExceeded):
        take(api, shared)
    assert onboard(common, first, network).status == 200
    assert onboard(common, second, network, member).status == 200
