"""Which hosts are in which cluster, and the routes that say so."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Struct
from sqlalchemy import Column, MetaData, Table, Text, delete, insert, select

from quantum.errors import Conflict, HostNotFound, InvalidInput, NotFound
from quantum.plugin import Call, Route, Transaction

MAX_HOSTS = 10_000
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,254}")

_metadata = MetaData()
_clusters = Table("clusters", _metadata, Column("name", Text, primary_key=True))
_members = Table(
    "cluster_hosts", _metadata, Column("host", Text, primary_key=True), Column("cluster", Text)
)


class ClusterNotFound(NotFound): ...


class HostInAnotherCluster(Conflict): ...


class ClusterFields(Struct, forbid_unknown_fields=True):
    hosts: Annotated[list[str], msgspec.Meta(max_length=MAX_HOSTS)]
    id: str | None = None
    name: str | None = None


class ClusterBody(Struct, forbid_unknown_fields=True):
    cluster: ClusterFields


class Cluster(Struct):
    id: str
    name: str
    hosts: list[str]


class OneCluster(Struct):
    cluster: Cluster


class Clusters(Struct):
    clusters: list[Cluster]


def clusters_of(tx: Transaction, hosts: Sequence[str]) -> dict[str, str]:
    """By host, for those that are in one."""
    chunks = (hosts[start : start + 1000] for start in range(0, len(hosts), 1000))
    queries = (select(_members).where(_members.c.host.in_(chunk)) for chunk in chunks)
    return {row.host: row.cluster for query in queries for row in tx.execute(query)}


def _index(tx: Transaction, call: Call) -> object:
    if call.query:
        raise InvalidInput.because("clusters cannot be filtered. Leave out the query")
    found: dict[str, list[str]] = {row.name: [] for row in tx.execute(select(_clusters))}
    for row in tx.execute(select(_members)):
        found[row.cluster].append(row.host)
    return Clusters([_view(name, found[name]) for name in sorted(found)])


def _show(tx: Transaction, call: Call) -> object:
    name = _existing(tx, call)
    hosts = tx.execute(select(_members.c.host).where(_members.c.cluster == name)).scalars()
    return OneCluster(_view(name, hosts))


def _view(name: str, hosts: Iterable[str]) -> Cluster:
    return Cluster(name, name, sorted(hosts))


def _put(tx: Transaction, call: Call) -> object:
    name = _checked(call.path["name"])
    hosts = _hosts_in(call.body, name)
    _ensure(tx, name)
    tx.execute(delete(_members).where(_members.c.cluster == name))
    _join(tx, name, hosts)
    return _show(tx, call)


def _delete(tx: Transaction, call: Call) -> None:
    tx.lock("members")
    name = _existing(tx, call)
    tx.execute(delete(_members).where(_members.c.cluster == name))
    tx.execute(delete(_clusters).where(_clusters.c.name == name))


def _add_host(tx: Transaction, call: Call) -> object:
    name, host = _checked(call.path["name"]), _checked(call.path["host"])
    _ensure(tx, name)
    _leave(tx, name, host)
    _join(tx, name, [host])
    return _show(tx, call)


def _remove_host(tx: Transaction, call: Call) -> None:
    tx.lock("members")
    name, host = _existing(tx, call), _checked(call.path["host"])
    if not _leave(tx, name, host):
        raise HostNotFound(f"Host {host} is not in cluster {name}. GET the cluster for its hosts.")


def _ensure(tx: Transaction, name: str) -> None:
    tx.lock("members")
    if not _exists(tx, name):
        tx.execute(insert(_clusters).values(name=name))


def _join(tx: Transaction, name: str, hosts: Sequence[str]) -> None:
    for host, other in clusters_of(tx, hosts).items():
        raise HostInAnotherCluster(f"Host {host} is in cluster {other}. Take it out of that first.")
    if hosts:
        tx.execute(insert(_members).values([{"host": host, "cluster": name} for host in hosts]))


def _leave(tx: Transaction, name: str, host: str) -> bool:
    this = delete(_members).where(_members.c.cluster == name, _members.c.host == host)
    return bool(tx.execute(this).rowcount)


def _exists(tx: Transaction, name: str) -> bool:
    return bool(tx.execute(select(_clusters).where(_clusters.c.name == name)).first())


def _existing(tx: Transaction, call: Call) -> str:
    name = call.path["name"]
    if _NAME.fullmatch(name) and _exists(tx, name):
        return name
    raise ClusterNotFound(
        f"Cluster {name[:80]!r} could not be found. GET /v2.0/clusters lists them."
    )


def _hosts_in(body: Any, name: str) -> list[str]:
    try:
        fields = msgspec.convert(body, ClusterBody).cluster
    except msgspec.ValidationError as error:
        example = '{"cluster": {"hosts": ["host1"]}}'
        raise InvalidInput.because(f"{str(error)[:200]}. Send a body like {example}") from None
    if {fields.id, fields.name} - {None, name}:
        raise InvalidInput.because("a cluster's id and name are those in its path. Leave them out")
    return sorted({_checked(host) for host in fields.hosts})


def _checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidInput.because(
            f"{name[:80]!r} cannot name a cluster or a host. Use up to 255 letters, digits, '.', "
            "'-' and '_', starting with a letter or digit"
        )
    return name


ROUTES = (
    Route("GET", "/clusters", _index, summary="List clusters", reply=Clusters),
    Route("GET", "/clusters/{name}", _show, summary="Show a cluster", reply=OneCluster),
    Route(
        "PUT",
        "/clusters/{name}",
        _put,
        summary="Create a cluster, or replace its hosts",
        body=ClusterBody,
        reply=OneCluster,
    ),
    Route("DELETE", "/clusters/{name}", _delete, summary="Delete a cluster", reply=None),
    Route(
        "PUT",
        "/clusters/{name}/hosts/{host}",
        _add_host,
        summary="Put a host in a cluster",
        body=None,
        reply=OneCluster,
    ),
    Route(
        "DELETE",
        "/clusters/{name}/hosts/{host}",
        _remove_host,
        summary="Take a host out of a cluster",
        reply=None,
    ),
)
