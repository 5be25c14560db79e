"""Whatever is done in whatever order, hosts are told just what follows from the API's state."""

import random
from contextlib import suppress

from quantum.errors import BadRequest, Conflict, NotFound
from tests.support.routing import (
    EDGE,
    Pretender,
    attach,
    detach,
    new_floating,
    new_router,
    public,
)

MODES = [{"distributed": True}] * 3 + [{"distributed": False, "ha": False}, {"ha": True}]
KINDS = [{}, {"network_host": True}, {"network_host": True}, {"runs_services": False}]
SEED, STEPS = 5, 30


def check(api, hosts):
    states = {host.name: host.state for host in hosts}
    agents = {agent["host"]: agent["configurations"] for agent in api.list("agent")}
    ports = api.list("port")
    keepers = {name for name, agent in agents.items() if agent["network_host"]}
    linux = {
        p["id"]: host
        for p in ports
        if agents.get(host := p["binding:host_id"], {}).get("runs_services")
    }
    central = {}
    for router in api.list("router"):
        own = [
            p
            for p in ports
            if (p["device_id"], p["device_owner"]) == (router["id"], "network:router_interface")
        ]
        networks = {port["network_id"] for port in own}
        guests = {linux[p["id"]] for p in ports if p["id"] in linux and p["network_id"] in networks}
        found = api.request("GET", f"/routers/{router['id']}/l3-agents", reply=dict)["agents"]
        chosen = {agent["host"] for agent in found if agent["router_central"]}
        assert (chosen <= keepers, len(chosen)) == (True, min(len(keepers), 1 + router["ha"]))
        told = {
            name: s.routers[router["id"]] for name, s in states.items() if router["id"] in s.routers
        }
        assert told.keys() == chosen | (guests if router["distributed"] else set())
        for each in told.values():
            assert {*each.interfaces} == {port["id"] for port in own}
            assert bool(each.gateway) == bool(router["external_gateway_info"])
        central[router["id"]] = chosen, router["distributed"]
    for floating in api.list("floatingip"):
        chosen, distributed = central.get(floating["router_id"], (set(), False))
        guest = linux.get(floating["port_id"])
        holders = {
            name
            for name, state in states.items()
            if any(f.id == floating["id"] for r in state.routers.values() for f in r.floating_ips)
        }
        assert holders == ({guest} if distributed and guest else chosen)
    edges = set()
    for state in states.values():
        used = {id for r in state.routers.values() for id in (*r.interfaces, r.gateway) if id}
        assert used == {id for id, p in state.ports.items() if p.role not in ("guest", "dhcp")}
        edges |= {id for id in used if state.ports[id].role == "edge"}
    assert edges == {port["id"] for port in ports if port["device_owner"] == EDGE}


def test_churn(cloud):
    api, rng = cloud.api, random.Random(SEED)
    pick, outside = rng.choice, public(cloud)
    hosts = [Pretender(cloud, f"host{n}", **KINDS[n]) for n in range(4)]
    networks = [cloud.network(f"10.0.{n}.0/24") for n in range(3)]
    routers = [new_router(api, outside, network) for network in networks[:2]]
    guests = [cloud.port(pick(networks), pick(hosts).name) for _ in range(4)]
    floating = [new_floating(api, outside) for _ in range(3)]

    def rebuild():
        api.delete("port", guests.pop(0)["id"])
        guests.append(cloud.port(pick(networks), pick(hosts).name))

    def evict(host):
        api.delete("agent", host.agent_id)
        host.register(**pick(KINDS))

    def bind():
        api.update(
            "port", pick(guests)["id"], {"binding:host_id": pick(["", *(h.name for h in hosts)])}
        )

    def associate():
        api.update("floatingip", pick(floating)["id"], port_id=pick(guests)["id"])

    gateways = [{}, {"network_id": outside["id"]}, {"network_id": outside["id"]}]
    actions = [
        *(rebuild, bind, bind, associate, associate),
        lambda: evict(pick(hosts)),
        lambda: pick(hosts).register(**pick(KINDS)),
        lambda: pick(hosts).says(pick(["active", "standby", "failed"])),
        lambda: api.update("router", pick(routers)["id"], pick(MODES)),
        lambda: api.update("router", pick(routers)["id"], external_gateway_info=pick(gateways)),
        lambda: attach(
            api,
            pick(routers),
            subnet_id=pick(networks)["subnets"][0],
            as_gateway=pick([True, False]),
        ),
        lambda: detach(api, pick(routers), subnet_id=pick(networks)["subnets"][0]),
    ]
    for _ in range(STEPS):
        with suppress(BadRequest, Conflict, NotFound):
            pick(actions)()
        check(api, hosts)
