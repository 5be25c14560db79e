"""Routers to test with, and pretend hosts that run them."""

import pytest

from quantum.errors import ApiError
from quantum.model.hoststate import HostState
from tests.support.protocol import linux_host, report, watch

SINGLE, HA = {"distributed": False}, {"ha": True}
EDGE = "network:floatingip_agent_gateway"


class Pretender:
    """A host whose state is built from the changes alone, and checked against the whole."""

    def __init__(self, cloud, name, **registration):
        self.cloud, self.name, self._state = cloud, name, HostState()
        self.register(**registration)

    def register(self, **registration):
        linux_host(self.cloud, self.name, **registration)

    def catch_up(self):
        update = watch(self.cloud, self.name, self._state.cursor)
        self._state = self._state.updated(update)
        assert self._state == HostState().updated(watch(self.cloud, self.name))
        for router in self._state.routers.values():
            assert {*router.interfaces, router.gateway} - {""} <= self._state.ports.keys()
        return update

    @property
    def state(self):
        self.catch_up()
        return self._state

    def router(self, router):
        return self.state.routers.get(router["id"])

    def floating(self):
        return [each.address for r in self.state.routers.values() for each in r.floating_ips]

    def says(self, state="active", reason=""):
        """Report on every router. An active one has all of its floating IPs working."""
        routers = [
            {
                "router_id": router.id,
                "state": state,
                "reason": reason,
                "serial": router.serial,
                "floating_ips": [each.id for each in router.floating_ips if state == "active"],
            }
            for router in self.state.routers.values()
        ]
        report(self.cloud, self.name, routers=routers)

    @property
    def agent_id(self):
        return self.cloud.api.list("agent", host=self.name)[0]["id"]


def public(cloud, *cidrs, subnet=None, **fields):
    cidrs = cidrs or ["203.0.113.0/24"]
    subnet = {"enable_dhcp": False, **(subnet or {})}
    return cloud.network(*cidrs, subnet=subnet, **{"router:external": True}, **fields)


def new_router(api, external=None, *networks, **fields):
    gateway = {"external_gateway_info": {"network_id": external["id"]}} if external else {}
    router = api.create("router", gateway | fields)
    for network in networks:
        for subnet_id in network["subnets"]:
            attach(api, router, subnet_id=subnet_id)
    return api.get("router", router["id"])


def attach(api, router, **body):
    return api.request("PUT", f"/routers/{router['id']}/add_router_interface", body, reply=dict)


def detach(api, router, **body):
    return api.request("PUT", f"/routers/{router['id']}/remove_router_interface", body, reply=dict)


def new_floating(api, external, port=None, **fields):
    target = {"port_id": port["id"]} if port else {}
    return api.create("floatingip", target | fields, floating_network_id=external["id"])


def agents_of(api, router):
    found = api.request("GET", f"/routers/{router['id']}/l3-agents", reply=dict)["agents"]
    return {agent["host"]: agent for agent in found}


def standing(api, kind, record):
    found = api.get(kind, record["id"])
    return found["status"], found["status_reason"]


def refusal(call, *arguments, **keywords):
    """The type of the error that the call must give."""
    with pytest.raises(ApiError) as caught:
        call(*arguments, **keywords)
    assert caught.value.status < 500, caught.value
    return type(caught.value).__name__
