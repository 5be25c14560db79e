"""Building routers in a lab, and seeing what their packets do."""

import json
import os
import socket
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from quantum.lab import linux, probes
from quantum.lab.machines import METADATA_ADDRESS
from quantum.lab.processes import wait_until

MODES = {
    "distributed": {"distributed": True},
    "single": {"distributed": False},
    "ha": {"distributed": False, "ha": True},
}


def router(lab, *networks, mode="distributed", snat=True, **fields):
    """A router from all the networks' subnets to `public`."""
    gateway = {"network_id": lab.public()["id"], "enable_snat": snat}
    made = lab.api.create("router", MODES[mode], external_gateway_info=gateway, **fields)
    for network in networks:
        for subnet_id in network["subnets"]:
            attach(lab, made, subnet_id=subnet_id)
    return made


def attach(lab, router, verb="add", **which):
    path = f"/routers/{router['id']}/{verb}_router_interface"
    return lab.api.request("PUT", path, which, reply=dict)


def float_to(lab, port_id, floating=None, **fields):
    """Point a floating IP, or a new one, at a port. Returns it once a host says that it works."""
    if floating is None:
        floating = lab.api.create("floatingip", floating_network_id=lab.public()["id"], **fields)
    lab.api.update("floatingip", floating["id"], port_id=port_id)
    return wait_for_status(lab, "floatingip", floating, "ACTIVE")


def wait_for_status(lab, kind, resource, status):
    now = partial(lab.api.get, kind, resource["id"])
    assert wait_until(lambda: now()["status"] == status, 30), now()
    return now()


def edge_addresses(lab):
    """Each host's IPv4 address on `public`."""
    ports = lab.api.list("port", device_owner="network:floatingip_agent_gateway")
    hosts = {agent["id"]: agent["host"] for agent in lab.api.list("agent")}
    return {hosts[port["device_id"]]: ipv4(port["fixed_ips"]) for port in ports}


def source_address(lab, router, host):
    """What the guests of that host look like from outside."""
    router = lab.api.get("router", router["id"])
    if router["distributed"]:
        return edge_addresses(lab)[host.name]
    return ipv4(router["external_gateway_info"]["external_fixed_ips"])


def ipv4(fixed_ips):
    (address,) = (each["ip_address"] for each in fixed_ips if "." in each["ip_address"])
    return address


def ipv6(guest):
    return next(address for address in guest.addresses if ":" in address)


def namespaces(host, kind):
    names = (line.split()[0] for line in host.run("ip", "netns").stdout.splitlines())
    return [name for name in names if name.startswith(f"quantum-{kind}-")]


def inside(host, namespace, *command):
    return host.run("ip", "netns", "exec", namespace, *command).stdout


def connect(stack, source, target, address, device=""):
    """Both ends of a TCP connection from `source` to `address`, which must lead to `target`."""
    with target.socket(_family(address)) as listener:
        listener.bind(("", 0))
        listener.listen()
        listener.settimeout(30)
        to = address, listener.getsockname()[1]
        client = stack.enter_context(probes.connect(source, to, device=device))
        server = stack.enter_context(listener.accept()[0])
    server.settimeout(30)
    return client, server


def carries(one, other):
    """Whether several full packets get through each way."""
    for sender, receiver in ((one, other), (other, one)):
        sender.sendall(sent := os.urandom(8000))
        with receiver.makefile("rb") as received:
            if received.read(len(sent)) != sent:
                return False
    return True


def seen_as(source, target, address, device=""):
    """The address that `target` sees when `source` talks to it at `address`."""
    with ExitStack() as stack:
        client, server = connect(stack, source, target, address, device)
        assert carries(client, server)
        return server.getpeername()[0]


def arrives(source, target, address, *, posing_as=None, seconds=0.2):
    """The source that a datagram has when it reaches `target`. None if none does in time."""
    family = _family(address)
    with (
        target.socket(family, socket.SOCK_DGRAM) as receiver,
        source.socket(family, socket.SOCK_DGRAM) as sender,
    ):
        receiver.bind(("", 0))
        receiver.settimeout(0.02)
        if posing_as:
            sender.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
            sender.bind((posing_as, 0))
        heard = []

        def try_once():
            with suppress(OSError):
                sender.sendto(b"?", (address, receiver.getsockname()[1]))
                heard.append(receiver.recvfrom(1)[1][0])
            return heard

        wait_until(try_once, seconds)
        return heard[0] if heard else None


def instance_id(guest):
    """Who the metadata service says that it is."""
    with probes.connect(guest, (METADATA_ADDRESS, 80)) as line:
        line.sendall(b"GET /openstack/latest/meta_data.json HTTP/1.0\r\n\r\n")
        with line.makefile("rb") as answer:
            head, _, body = answer.read().partition(b"\r\n\r\n")
    assert b" 200 " in head, (guest, head, body)
    return json.loads(body)["uuid"]


def _family(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


class Namespace:
    """One of an agent's, as far as `arrives` needs."""

    def __init__(self, host, name):
        self._host, self._path = host, Path("/run/netns", name)

    def socket(self, *arguments):
        def enter_and_open():
            with self._path.open() as namespace:
                linux.setns(namespace.fileno())
            return socket.socket(*arguments)

        return self._host.call(enter_and_open)
