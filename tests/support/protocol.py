"""Playing an agent by hand."""

from quantum.model import Host
from quantum.model.hoststate import HostUpdate, Receipt
from tests.support.waiting import wait_for


def linux_host(cloud, name, **fields):
    """Register a host that runs services."""
    plain = {"hypervisor": "pretend", "switch": "pretend", "vif_type": "tap"}
    fields = {**plain, "uplinks": {"physnet1": "eth1"}, "runs_services": True, **fields}
    cloud.api.request("PUT", f"/hosts/{name}", Host(name=name, **fields), reply=Receipt)


def watch(cloud, host, cursor="", wait=0):
    query = {"cursor": cursor, "wait": wait}
    return cloud.api.request("GET", f"/hosts/{host}/state", query=query, reply=HostUpdate)


def report(cloud, host, *, token=None, **body):
    answer = cloud.http("POST", f"/v2.0/hosts/{host}/reports", body, token=token)
    assert answer.status == 200, answer.body


def said(port, wired, reason="", **more):
    named = {"port_id": port.id, "binding_id": port.binding_id}
    return [{**named, "wired": wired, "reason": reason, **more}]


def orders(cloud, host, *actions):
    """Wait until the host's open orders are these, and give them."""

    def just_these():
        found = watch(cloud, host).orders
        return tuple(order.action for order in found) == actions and found

    return wait_for(just_these, f"the orders {actions}")


def parked(cloud):
    """How many requests are waiting in the server."""
    return len(cloud._serving._server.config.app._parked)
