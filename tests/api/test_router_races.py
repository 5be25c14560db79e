"""Routers under many clients at once, through two server processes on one PostgreSQL."""

import random

from quantum.model.hoststate import HostState, HostUpdate
from tests.api.test_races import apis, outcomes, race, with_subnet  # noqa: F401
from tests.support.routing import EDGE, agents_of, attach, new_floating, new_router
from tests.support.waiting import wait_for


def register(api, name, **more):
    plain = {"hypervisor": "a", "switch": "b", "vif_type": "tap", "uplinks": {"physnet1": "e"}}
    host = {"name": name, **plain, "runs_services": True, **more}
    api.request("PUT", f"/hosts/{name}", host, reply=object)


def state_of(api, host):
    return HostState().updated(api.request("GET", f"/hosts/{host}/state", reply=HostUpdate))


def network(api, cidr, external=False):
    id = with_subnet(api, cidr, enable_dhcp=False)
    return api.update("network", id, {"router:external": external})


def test_guests_that_come_go_and_move_leave_each_host_with_just_what_it_needs(apis):  # noqa: F811
    api, hosts = apis[0], [f"host{n}" for n in range(6)]
    for host in hosts:
        register(api, host)
    outside = network(api, "203.0.113.0/24", external=True)
    networks = [network(api, f"10.0.{n}.0/24") for n in range(6)]
    routers = [new_router(api, outside, *networks[n : n + 3])["id"] for n in (0, 3)]
    router_of = {each["id"]: routers[n // 3] for n, each in enumerate(networks)}

    def live(api, number):
        rng = random.Random(number)
        bound = {"binding:host_id": rng.choice(hosts)}
        port = api.create("port", bound, network_id=rng.choice(networks)["id"])
        new_floating(api, outside, port)
        api.update("port", port["id"], {"binding:host_id": rng.choice(hosts)})
        return port if number % 8 == 0 else api.delete("port", port["id"])

    assert outcomes(race(apis, 48, live)) == {"made": 48}
    floating = api.list("floatingip", floating_network_id=outside["id"])
    used = {each["port_id"]: each["id"] for each in floating if each["port_id"]}
    assert (len({each["floating_ip_address"] for each in floating}), len(used)) == (48, 6)
    edges = set()
    for host in hosts:
        state = state_of(api, host)
        guests = [port for port in state.ports.values() if port.role == "guest"]
        assert state.routers.keys() == {router_of[guest.network_id] for guest in guests}
        assert all(len(router.interfaces) == 3 for router in state.routers.values())
        held = {each.id for router in state.routers.values() for each in router.floating_ips}
        assert held == {used[guest.id] for guest in guests}
        its = {router.gateway for router in state.routers.values()}
        assert len(its) == bool(guests)
        edges |= its
    assert edges == {port["id"] for port in api.list("port", device_owner=EDGE)}


def test_one_of_two_rivals_wins(apis):  # noqa: F811
    api = apis[0]
    outside, web = network(api, "198.51.100.0/24", external=True), network(api, "10.1.0.0/24")
    routers = [new_router(api, outside) for _ in range(8)]
    joined = race(apis, 8, lambda api, n: attach(api, routers[n], subnet_id=web["subnets"][0]))
    assert outcomes(joined) == {"made": 1, "IpAddressAlreadyAllocated": 7}

    twins = [network(api, "10.2.0.0/24")["subnets"][0] for _ in range(8)]
    joined = race(apis, 8, lambda api, n: attach(api, routers[0], subnet_id=twins[n]))
    assert outcomes(joined) == {"made": 1, "BadRequest": 7}

    port = api.create("port", network_id=web["id"])
    floated = race(apis, 8, lambda api, _: new_floating(api, outside, port))
    assert outcomes(floated) == {"made": 1, "FloatingIPPortAlreadyAssociated": 7}
    assert len(api.list("port", network_id=outside["id"], device_owner="network:floatingip")) == 1


def test_no_router_misses_a_network_host_that_is_arriving(apis):  # noqa: F811
    def act(api, number):
        if number in (7, 16):
            return register(api, f"net{number}", network_host=True)
        return api.create("router", ha=True)

    made = race(apis, 24, act)
    assert outcomes(made) == {"made": 24}
    for router in filter(None, made):  # Past the first few, upkeep places them.
        wait_for(lambda r=router: agents_of(apis[0], r).keys() == {"net7", "net16"}, "both hosts")


def test_no_subnet_misses_a_network_host_that_is_arriving(apis):  # noqa: F811
    for agent in apis[0].list("agent"):
        apis[0].delete("agent", agent["id"])
    ids = [apis[0].create("network")["id"] for _ in range(16)]

    def act(api, number):
        if number == 8:
            register(api, "keeper", network_host=True)
        return api.create("subnet", network_id=ids[number], cidr="10.0.0.0/24", ip_version=4)

    assert outcomes(race(apis, 16, act)) == {"made": 16}
    wait_for(lambda: {p.network_id for p in state_of(apis[0], "keeper").ports.values()} >= {*ids})
