"""The cloud is made of equal blocks. The API builds the first, and the others are its rows, copied.

Through the API, and with its hosts' reports, the whole would take a quarter of an hour.
"""

import random
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import psycopg

from benchmarks.scale.truth import Guest
from benchmarks.scale.wire import Wire
from quantum.db.tables import metadata

CONFIG = "[basic_vlan]\nvlan_ranges = physnet1:1:4094, physnet2:1:4094\n"
UPLINKS = {"physnet1": "eth1", "physnet2": "eth2"}
NETWORKS_A_PROJECT = 2

# The cloud's own tables, and its past.
_NOT_COPIED = {"agents", "tokens", "pulse", "change_head", "changes", "answers", "tenures"}
_NAMES = re.compile(
    r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|host\d{4}|fa:16:3e(?::[0-9a-f]{2}){3}"
    r'|(?<=physnet\d[\t:])\d+|(?<="segmentation_id":)\d+)'
)


class Shape(NamedTuple):
    hosts: int
    network_hosts: int = 8
    spread: int = 20
    """The hosts of a block. Each host is in two blocks."""
    projects: int = 20
    """In a block."""
    guests: int = 25
    """On a network."""

    @property
    def blocks(self) -> int:
        return 2 * self.hosts // self.spread

    @property
    def networks(self) -> int:
        """In a block, apart from its external one."""
        return self.projects * NETWORKS_A_PROJECT

    def hosts_of(self, block: int) -> list[str]:
        first = block * self.spread // 2
        return [host_name((first + n) % self.hosts) for n in range(self.spread)]


def host_name(number: int) -> str:
    return f"host{number:04}"


def asking_for(project_id: str, network_id: str, host: str, dns_name: str) -> dict[str, str]:
    place = {"project_id": project_id, "network_id": network_id, "binding:host_id": host}
    device = {"device_id": str(uuid.uuid4()), "device_owner": "compute:nova"}
    return {**place, **device, "dns_name": dns_name}


def as_guest(port: Mapping[str, Any]) -> Guest:
    return Guest(
        **{name: port[name] for name in Guest._fields if name in port},
        group_id=port["security_groups"][0],
        host=port["binding:host_id"],
        ip_address=port["fixed_ips"][0]["ip_address"],
    )


async def build_first(api: Wire, shape: Shape) -> list[Guest]:
    """Every fifth project has a router, and the guests of every fourth network have DNS names."""

    async def make(kind: str, **fields: object) -> str:
        return str((await api.json("POST", f"/{kind}s", {kind: fields}))[kind]["id"])

    async def network(project_id: str, cidr: str, physnet: str, **more: bool) -> tuple[str, str]:
        provider = {"provider:network_type": "vlan", "provider:physical_network": physnet}
        id = await make("network", project_id=project_id, **provider, **more)
        subnet = {"network_id": id, "cidr": cidr, "ip_version": 4, "enable_dhcp": not more}
        return id, await make("subnet", project_id=project_id, **subnet)

    external = {"router:external": True}
    outside, _ = await network(str(uuid.uuid4()), "198.18.0.0/24", "physnet2", **external)
    hosts = shape.hosts_of(0)
    guests: list[Guest] = []
    for number in range(shape.projects):
        project, router = str(uuid.uuid4()), None
        if number % 5 == 0:
            gateway = {"network_id": outside}
            router = await make("router", project_id=project, external_gateway_info=gateway)
        for n in range(NETWORKS_A_PROJECT):
            id, subnet = await network(project, f"10.0.{n}.0/24", "physnet1")
            if router:
                path = f"/routers/{router}/add_router_interface"
                await api.json("PUT", path, {"subnet_id": subnet})
            named = (number * NETWORKS_A_PROJECT + n) % 4 == 0
            ports = [
                asking_for(project, id, hosts[k % len(hosts)], f"guest{k}" if named else "")
                for k in range(len(guests), len(guests) + shape.guests)
            ]
            guests += map(as_guest, (await api.json("POST", "/ports", {"ports": ports}))["ports"])
    return guests


def copy_first(db: psycopg.Connection[Any], shape: Shape, guests: Sequence[Guest]) -> list[Guest]:
    """The other blocks' guests. Every host must have registered, and none may be connected."""
    tables = [table.name for table in metadata.sorted_tables if table.name not in _NOT_COPIED]
    with db.transaction(), db.cursor() as cursor:
        texts = {}
        for table in tables:
            with cursor.copy(f"COPY {table} TO STDOUT") as copy:
                texts[table] = _NAMES.split(b"".join(copy).decode())
        names = {name for parts in texts.values() for name in parts[1::2]}
        agents = dict(cursor.execute("SELECT host, id FROM agents").fetchall())
        renamings = list(_renamings(shape, names, agents))
        for table, parts in texts.items():
            with cursor.copy(f"COPY {table} FROM STDIN") as copy:
                for new in renamings:
                    renamed = parts.copy()
                    renamed[1::2] = map(new.__getitem__, parts[1::2])
                    copy.write("".join(renamed))
    return [Guest(*map(new.get, guest, guest)) for new in renamings for guest in guests]


def _renamings(
    shape: Shape, names: set[str], agents: Mapping[str, str]
) -> Iterator[dict[str, str]]:
    """For each copy, its own ids, MACs, VLAN ids and hosts. Network hosts serve them all."""
    macs = {name for name in names if name.startswith("fa:")}
    drawn = random.sample(range(2**24), len(macs) * shape.blocks)
    spare = (mac for n in drawn if (mac := f"fa:16:3e:{n.to_bytes(3).hex(':')}") not in macs)
    for block in range(1, shape.blocks):
        new = {id: id for id in agents.values()}
        for old, host in zip(shape.hosts_of(0), shape.hosts_of(block), strict=True):
            new[old], new[agents[old]] = host, agents[host]
        for name in names - new.keys():
            if name.isdecimal():
                new[name] = str(int(name) + block * shape.networks)
            else:
                new[name] = next(spare) if name in macs else str(uuid.uuid4())
        yield new
