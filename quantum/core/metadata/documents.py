"""The built-in service: OpenStack's documents, and as much of EC2's tree as small images read."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TypeAlias

from quantum.core import dhcp_fields
from quantum.core.context import Context
from quantum.core.kinds import Uuid
from quantum.core.metadata import formats, nics, seeds
from quantum.db import records
from quantum.model import Port
from quantum.model.metadata import GuestAnswer

# Clients ask for the versions that they know by name. What Quantum has is the same in each.
_OPENSTACK_VERSIONS = (
    *("2012-08-10", "2013-04-04", "2013-10-17", "2015-10-15", "2016-06-30", "2016-10-06"),
    *("2017-02-22", "2018-08-27", "latest"),
)
_EC2_VERSIONS = ("2009-04-04", "latest")

Node: TypeAlias = "Mapping[str, Node] | Callable[[], Node] | GuestAnswer | str"


def read(ctx: Context, port: Port, address: str, steps: Sequence[str]) -> GuestAnswer:
    guest = _Guest(ctx, port, address)
    openstack = dict.fromkeys(_OPENSTACK_VERSIONS, guest.openstack)
    node: Node = {**dict.fromkeys(_EC2_VERSIONS, guest.ec2), "openstack": openstack}
    for step in steps:
        # In EC2's tree a folder is listed as `name/`, and a key as `0=name`.
        names = {re.split("[/=]", name)[0]: name for name in node} if isinstance(node, dict) else {}
        if not isinstance(node, dict) or step not in names:
            return GuestAnswer.saying(404, "There is no such document.")
        node = node[names[step]]
        node = node() if callable(node) else node
    if isinstance(node, GuestAnswer):
        return node
    return GuestAnswer(200, ("\n".join(node) if isinstance(node, dict) else str(node)).encode())


class _Guest:
    def __init__(self, ctx: Context, port: Port, address: str) -> None:
        self._ctx = ctx
        self._port = port
        self._address = address

    def openstack(self) -> Node:
        return {
            "meta_data.json": self._meta_data,
            "network_data.json": self._network_data,
            **self._user_data("user_data"),
            "vendor_data.json": _json("{}"),
            "vendor_data2.json": _json("{}"),
        }

    def ec2(self) -> Node:
        return {"meta-data/": self._ec2_meta_data, **self._user_data("user-data")}

    def _meta_data(self) -> Node:
        document = {
            "uuid": self._id,
            "name": self._name,
            "hostname": self._hostname,
            "project_id": self._port.project_id,
            "launch_index": 0,
            "public_keys": self._keys,
            "keys": [{"name": n, "type": "ssh", "data": key} for n, key in self._keys.items()],
            "devices": [],
        }
        return _json(json.dumps(document))

    def _network_data(self) -> Node:
        return _json(formats.network_data(nics.plan(self._ctx, self._nics)))

    def _ec2_meta_data(self) -> Node:
        keys = {
            f"{number}={name}": {"openssh-key": key}
            for number, (name, key) in enumerate(self._keys.items())
        }
        return {
            "ami-launch-index": "0",
            "hostname": self._hostname,
            # CirrOS keeps asking for 40 s unless it starts so.
            "instance-id": f"i-{self._id.removeprefix('i-')}",
            "local-hostname": self._hostname,
            "local-ipv4": self._address,
            "mac": self._port.mac_address,
            **({"public-keys/": keys} if keys else {}),
        }

    def _user_data(self, name: str) -> dict[str, Node]:
        data = self._seed.user_data
        return {name: GuestAnswer(200, data, "application/octet-stream")} if data else {}

    @cached_property
    def _nics(self) -> list[Port]:
        return nics.beside(self._ctx, self._port)

    @cached_property
    def _seed(self) -> seeds.Seed:
        return seeds.of(self._ctx, self._nics)

    @property
    def _keys(self) -> dict[str, str]:
        return {f"key{number}": key for number, key in enumerate(self._seed.ssh_keys)}

    @property
    def _id(self) -> str:
        return self._port.device_id if self._port.vouched else self._nics[0].id

    @property
    def _name(self) -> str:
        """An instance may be known by an id, which makes a poor name."""
        first = self._nics[0]
        with suppress(ValueError):
            Uuid().parse(self._id)
            return first.name or first.dns_name or self._id
        return self._id

    @cached_property
    def _hostname(self) -> str:
        port = next((nic for nic in self._nics if nic.dns_name), self._nics[0])
        label = re.sub("[^a-z0-9]+", "-", self._name.lower()).strip("-")[:63].rstrip("-")
        domain = records.network(self._ctx.tx, port.network_id).dns_domain
        name = port.dns_name.partition(".")[0] or label or port.id
        return f"{name}.{dhcp_fields.domain_of(self._ctx, domain)}"


def _json(text: str) -> GuestAnswer:
    return GuestAnswer(200, text.encode(), "application/json")
