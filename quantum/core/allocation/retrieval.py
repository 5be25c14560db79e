"""Which networks a project may start a guest on."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import bindparam, or_, select

from quantum.core.access import READERS, WRITERS, Who
from quantum.core.allocation import topology
from quantum.core.context import Context
from quantum.core.fields import Field, Shape
from quantum.core.kinds import Choice, ListOf, Nullable, Text, Uuid
from quantum.db import records
from quantum.db.tables import networks
from quantum.errors import InvalidInput, PolicyNotAuthorized
from quantum.hints import shown
from quantum.model import Host, Network

SHARED, ALLOCATE = "SHARED", "ALLOCATE"
FLAG = Choice((SHARED, ALLOCATE))
_FLAGS = ListOf(FLAG, 10, repeats=True)
_IDS = ListOf(Uuid(), 1000, repeats=True)
_MOST_LISTED = 20

_IS_OWN = networks.c.project_id == bindparam("project_id")
_OLDEST_FIRST = select(networks).order_by(networks.c.created_at, networks.c.id)
_OWN = _OLDEST_FIRST.where(_IS_OWN)
_ANY_OWN = select(networks.c.id).where(_IS_OWN).limit(1)
_USABLE = _OLDEST_FIRST.where(or_(_IS_OWN, networks.c.shared))


class Wanted(NamedTuple):
    project_id: str
    ids: tuple[str, ...]
    flags: tuple[str, ...]

    @property
    def may_build(self) -> bool:
        return ALLOCATE in self.flags and not self.ids


class _Shape(Shape[Wanted]):
    name = "retrieve_networks"
    fields = (
        Field("project_id", Nullable(Text(empty=False)), create=Who.ANYONE),
        Field("tenant_id", Nullable(Text(empty=False)), attr="project_id", create=Who.ANYONE),
        Field("ids", Nullable(_IDS, ()), default=(), create=Who.ANYONE),
        Field("flags", Nullable(_FLAGS, ()), default=(), create=Who.ANYONE),
    )


RETRIEVAL = _Shape()


def project(ctx: Context, named: str | None) -> str:
    """The project that a request is about: by default, the caller's."""
    ctx.caller.require(READERS, "ask for a project's networks")
    project_id: str = Text(empty=False).check("project_id", named or ctx.caller.project_id)
    if not ctx.caller.owns(project_id):
        raise PolicyNotAuthorized("Only an admin can name another project. Name your own.")
    return project_id


def parse(ctx: Context, body: Any) -> Wanted:
    values = RETRIEVAL.check_new(ctx.caller, body)
    return Wanted(project(ctx, values.get("project_id")), values["ids"], values["flags"])


def of_project(ctx: Context, project_id: str, *, shared: bool) -> Sequence[Network]:
    rows = ctx.tx.all(_USABLE if shared else _OWN, project_id=project_id)
    return records.as_networks(ctx.tx, rows)


def find(ctx: Context, wanted: Wanted) -> Sequence[Network]:
    found = of_project(ctx, wanted.project_id, shared=SHARED in wanted.flags)
    return [network for network in found if network.id in wanted.ids] if wanted.ids else found


def find_or_build(ctx: Context, wanted: Wanted) -> Sequence[Network]:
    ctx.caller.require(WRITERS, "have a network built")
    topology.lock(ctx, wanted.project_id)
    return find(ctx, wanted) or [records.network(ctx.tx, topology.ensure(ctx, wanted.project_id))]


def lock_if_new(ctx: Context, project_ids: Iterable[str]) -> None:
    """Before any host's lock, or those who race to `choose` would wait for that, in threads."""
    for project_id in sorted(project_ids):
        if ctx.tx.postgres and not ctx.tx.first(_ANY_OWN, project_id=project_id):
            topology.lock(ctx, project_id)


def choose(ctx: Context, project_id: str, host: Host) -> Network:
    """The network of a guest that names none, as the first plugin sees it."""
    if not project_id:
        raise InvalidInput.because("give a network_id, a port_id, or the guest's project_id")
    name = next(iter(ctx.setup.plugins))
    plugin, handle = ctx.plugin(name)
    found = plugin.choose_networks(handle, project_id, host)
    if not found:
        raise InvalidInput.because(
            f"the plugin '{name}' has no network for project {shown(project_id)}. "
            "Name a network, or have an admin make a shared one"
        )
    if len(found) > 1:
        listed = ", ".join(f"{each.id} ({shown(each.name)})" for each in found[:_MOST_LISTED])
        more = f", and {len(found) - _MOST_LISTED} more" if len(found) > _MOST_LISTED else ""
        raise InvalidInput.because(
            f"project {shown(project_id)} could use several networks. Name one of: {listed}{more}"
        )
    return found[0]
