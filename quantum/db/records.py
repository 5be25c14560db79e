"""Loads and stores projects' resources as the model's records."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec
from sqlalchemy import Table, bindparam, delete, func, insert, select, update

from quantum.db.tables import addresses, networks, ports, routing, security, segments, subnets
from quantum.db.transaction import Rows, Tx
from quantum.model import FixedIp, FloatingIp, Network, Port, Router, Segment, Subnet
from quantum.model.resources import Owned
from quantum.model.security import SecurityGroup, SecurityGroupRule

R = TypeVar("R", bound=msgspec.Struct)

_TABLES: dict[type[Owned], Table] = {
    Network: networks,
    Subnet: subnets,
    Port: ports,
    Router: routing.routers,
    FloatingIp: routing.floating_ips,
    SecurityGroup: security.groups,
    SecurityGroupRule: security.rules,
}
_STORED = {
    kind: [name for name in kind.__struct_fields__ if name in table.c]
    for kind, table in _TABLES.items()
}
_BY_ID = {k: select(t).where(t.c.id.in_(bindparam("ids"))) for k, t in _TABLES.items()}
_INSERT = {k: insert(t) for k, t in _TABLES.items()}
_UPDATE = {k: update(t).where(t.c.id == bindparam("key")) for k, t in _TABLES.items()}
_DELETE = {k: delete(t).where(t.c.id == bindparam("key")) for k, t in _TABLES.items()}

_SEGMENTS = (
    select(segments)
    .where(segments.c.network_id.in_(bindparam("ids")), ~segments.c.retired)
    .order_by(segments.c.position)
)
_SUBNET_IDS = (
    select(subnets.c.network_id, subnets.c.id)
    .where(subnets.c.network_id.in_(bindparam("ids")))
    .order_by(subnets.c.position)
)
_SUBNETS_OF = (
    select(subnets)
    .where(subnets.c.network_id == bindparam("network_id"))
    .order_by(subnets.c.position)
)
_LAST_POSITION = select(func.max(subnets.c.position)).where(
    subnets.c.network_id == bindparam("network_id")
)
_PORTS_OF = select(ports).where(ports.c.network_id == bindparam("network_id")).order_by(ports.c.id)
_ADDRESSES = (
    select(addresses.c.port_id, addresses.c.subnet_id, addresses.c.ip_address)
    .where(addresses.c.port_id.in_(bindparam("ids")))
    .order_by(addresses.c.position)
)
_ADD_ADDRESS = insert(addresses)
_DROP_ADDRESSES = (
    delete(addresses)
    .where(addresses.c.port_id == bindparam("port_id"))
    .returning(addresses.c.ip_address, addresses.c.since)
)


def convert(rows: Rows, kind: type[R], **children: Any) -> list[R]:
    """Rows as records. Each of `children` maps a record's id to the value of that field."""
    names = [*map(str, rows[0]._fields)] if rows else []  # msgspec takes no subclass of str.
    found = [dict(zip(names, row, strict=True)) for row in rows]
    for name, by_id in children.items():
        for fields in found:
            fields[name] = by_id[fields["id"]]
    return [msgspec.convert(fields, kind) for fields in found]


def as_networks(tx: Tx, rows: Rows) -> list[Network]:
    ids = [row.id for row in rows]
    held: defaultdict[str, list[Segment]] = defaultdict(list)
    segment_rows = tx.all_among(_SEGMENTS, ids)
    for row, segment in zip(segment_rows, convert(segment_rows, Segment), strict=True):
        held[row.network_id].append(segment)
    subnet_ids = defaultdict(list)
    for network_id, subnet_id in tx.all_among(_SUBNET_IDS, ids):
        subnet_ids[network_id].append(subnet_id)
    return convert(rows, Network, segments=held, subnet_ids=subnet_ids)


def as_subnets(tx: Tx, rows: Rows) -> list[Subnet]:
    return convert(rows, Subnet)


def as_ports(tx: Tx, rows: Rows) -> list[Port]:
    return convert(rows, Port, fixed_ips=fixed_ips(tx, rows))


def fixed_ips(tx: Tx, port_rows: Rows) -> defaultdict[str, list[FixedIp]]:
    by_port = defaultdict(list)
    for port_id, subnet_id, ip_address in tx.all_among(_ADDRESSES, (row.id for row in port_rows)):
        by_port[port_id].append(FixedIp(subnet_id=subnet_id, ip_address=ip_address))
    return by_port


def ports_by_id(tx: Tx, ids: Iterable[str]) -> dict[str, Port]:
    return {found.id: found for found in as_ports(tx, tx.all_among(_BY_ID[Port], ids))}


def port(tx: Tx, id: str) -> Port:
    """A port that is known to exist."""
    return ports_by_id(tx, [id])[id]


def network(tx: Tx, id: str) -> Network:
    """A network that is known to exist."""
    return as_networks(tx, tx.all_among(_BY_ID[Network], [id]))[0]


def subnets_of(tx: Tx, network_id: str) -> list[Subnet]:
    """Oldest first."""
    return as_subnets(tx, tx.all(_SUBNETS_OF, network_id=network_id))


def ports_of(tx: Tx, network_id: str) -> list[Port]:
    return as_ports(tx, tx.all(_PORTS_OF, network_id=network_id))


def add(tx: Tx, record: Owned) -> None:
    values = {name: getattr(record, name) for name in _STORED[type(record)]}
    if isinstance(record, Subnet):
        values["position"] = (tx.scalar(_LAST_POSITION, network_id=record.network_id) or 0) + 1
    tx.run(_INSERT[type(record)], **values)
    if isinstance(record, Port):
        _add_addresses(tx, record, {})


def change(tx: Tx, old: Owned, new: Owned) -> None:
    differ = (name for name in _STORED[type(new)] if getattr(old, name) != getattr(new, name))
    tx.run(_UPDATE[type(new)], key=new.id, **{name: getattr(new, name) for name in differ})
    if isinstance(old, Port) and isinstance(new, Port) and old.fixed_ips != new.fixed_ips:
        held = {row.ip_address: row.since for row in tx.all(_DROP_ADDRESSES, port_id=new.id)}
        _add_addresses(tx, new, held)


def remove(tx: Tx, record: Owned) -> None:
    tx.run(_DELETE[type(record)], key=record.id)


def _add_addresses(tx: Tx, port: Port, since: Mapping[str, float]) -> None:
    rows = [
        {"port_id": port.id, "position": position, **msgspec.structs.asdict(fixed)}
        | {"since": since.get(fixed.ip_address, tx.seconds)}
        for position, fixed in enumerate(port.fixed_ips)
    ]
    tx.run_many(_ADD_ADDRESS, rows)
