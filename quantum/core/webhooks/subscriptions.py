"""Webhooks, as a project sees them."""

import base64
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from msgspec.structs import asdict, replace
from sqlalchemy import bindparam, delete, func, insert, select, update

from quantum.core.access import READERS, Who
from quantum.core.context import Context
from quantum.core.fields import Field, Values
from quantum.core.kinds import Choice, Integer, Kind, ListOf, Nullable, Schema, Text, Time
from quantum.core.owned import OWNED_FIELDS, OwnedResource, editable, owned_filters, stamped
from quantum.db import changelog, records
from quantum.db.tables.webhooks import webhooks
from quantum.db.transaction import Entry, Rows, timestamp
from quantum.errors import InvalidInput, OverQuota, PolicyNotAuthorized, WebhookNotFound
from quantum.hints import shown
from quantum.model.resources import Owned

TOPIC = "webhooks"
"""A subscription was made, changed or deleted. Another entry names it, after `ONE_TOPIC`."""
ONE_TOPIC = "webhook:"
KINDS = {
    "network": "network",
    "subnet": "subnet",
    "port": "port",
    "router": "router",
    "floatingip": "floating_ip",
    "security_group": "security_group",
    "security_group_rule": "security_group_rule",
}
"""Each resource's name in the API, and its field in a `Change`."""
ADDRESS_ALLOCATED = "port.address_allocated"
HEALTHY: Values = {
    "status": "ACTIVE",
    "status_reason": "",
    "failures": 0,
    "failing_since": None,
    "retry_at": None,
}

_EVENTS = (
    *(f"{kind}.{action}" for kind in KINDS for action in ("created", "updated", "deleted", "*")),
    ADDRESS_ALLOCATED,
)
_URL = re.compile(
    r"https?://(\[[0-9a-f:.]+\]|([\w-]{1,63}\.)*[\w-]{1,63}\.?)(:\d{1,5})?([/?][!-\"$-~]*)?",
    re.ASCII | re.IGNORECASE,
)
_COUNT = select(func.count()).where(webhooks.c.project_id == bindparam("project_id"))
_INSERT = insert(webhooks)
_UPDATE = update(webhooks).where(webhooks.c.id == bindparam("key"))
_DELETE = delete(webhooks).where(webhooks.c.id == bindparam("key"))


class Webhook(Owned, frozen=True, kw_only=True):
    url: str
    events: tuple[str, ...]
    signing_key: str
    position: int
    status: str
    status_reason: str
    failures: int
    failing_since: float | None
    retry_at: float | None
    events_dropped_at: float | None = None
    secret: str | None = None
    """The signing key, in the request that makes it and in no other."""

    def wants(self, event: str) -> bool:
        return not self.events or event in self.events or f"{event.split('.')[0]}.*" in self.events


class Target(NamedTuple):
    tls: bool
    host: str
    port: int
    authority: str
    path: str

    @classmethod
    def of(cls, url: str) -> Self:
        parts = urlsplit(url)
        tls = parts.scheme == "https"
        port = (443 if tls else 80) if parts.port is None else parts.port
        path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        return cls(tls, parts.hostname or "", port, parts.netloc, path)


class _Url(Kind):
    def schema(self, reply: bool) -> Schema:
        return {**Text(2000).schema(reply), "examples": ["https://example.org/hook"]}

    def parse(self, value: Any) -> str:
        url = Text(2000).parse(value)
        with suppress(ValueError):
            if _URL.fullmatch(url) and Target.of(url).port:
                return url
        raise ValueError(
            f"{shown(url)} is not a URL to deliver to. Write it like https://example.org/hook, in "
            "ASCII, with no space, user name or fragment"
        )


def _time(name: str) -> Field:
    def get(hook: Webhook) -> str | None:
        seconds = getattr(hook, name)
        return None if seconds is None else timestamp(seconds)

    return Field(name, Nullable(Time()), get=get)


class Webhooks(OwnedResource[Webhook]):
    name = "webhook"
    table = webhooks
    not_found = WebhookNotFound
    readers = READERS  # type: ignore[assignment]
    filters = owned_filters(webhooks)
    fields = (
        *OWNED_FIELDS,
        editable("url", _Url(), required=True),
        Field("events", ListOf(Choice(_EVENTS), len(_EVENTS)), default=(), create=Who.ANYONE),
        Field("secret", Nullable(Text())),
        Field("status", Choice(("ACTIVE", "FAILED"))),
        Field("status_reason", Text()),
        Field("failures", Integer()),
        _time("failing_since"),
        _time("retry_at"),
        _time("events_dropped_at"),
    )

    def load(self, ctx: Context, rows: Rows) -> Sequence[Webhook]:
        return records.convert(rows, Webhook)

    def lock(self, ctx: Context, id: str | None, items: Sequence[Values]) -> None:
        ctx.tx.lock(TOPIC)

    def create(self, ctx: Context, values: Values) -> Webhook:
        key = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
        start = end_of(changelog.head(ctx.tx))
        hook = Webhook(**stamped(ctx, values), **HEALTHY, signing_key=key, position=start)
        _check_destination(ctx, hook.url)
        most = ctx.setup.webhooks.max_per_project
        if ctx.tx.scalar(_COUNT, project_id=hook.project_id) >= most:
            raise OverQuota(
                f"A project may have {most} webhook(s). Delete one, or have the operator raise "
                "[webhooks] max_per_project."
            )
        ctx.tx.run(_INSERT, **{k: v for k, v in asdict(hook).items() if k in webhooks.c})
        _announce(ctx, hook)
        return replace(hook, secret=key)

    def update(self, ctx: Context, record: Webhook, values: Values) -> Webhook:
        if replace(record, **values) == record:
            return record
        if values.get("url", record.url) != record.url:
            _check_destination(ctx, values["url"])
            values = {**values, **HEALTHY}
        return _store(ctx, record, values)

    def delete(self, ctx: Context, record: Webhook) -> None:
        ctx.tx.run(_DELETE, key=record.id)
        _announce(ctx, record)


WEBHOOKS = Webhooks()


def resume(ctx: Context, id: str) -> Webhook:
    """Try again now, from the first event that was not delivered."""
    ctx.caller.require(WEBHOOKS.writers, "resume a webhook")
    WEBHOOKS.lock(ctx, id, ())
    hook = WEBHOOKS.find(ctx, id)
    return _store(ctx, hook, HEALTHY) if hook.failures else hook


def end_of(seq: int) -> int:
    """A position counts two for each change, as one that allocates an address is two events."""
    return 2 * seq + 1


def _store(ctx: Context, hook: Webhook, values: Values) -> Webhook:
    values = {**values, "revision_number": hook.revision_number + 1, "updated_at": ctx.tx.now}
    ctx.tx.run(_UPDATE, key=hook.id, **values)
    _announce(ctx, hook)
    return replace(hook, **values)


def _announce(ctx: Context, hook: Webhook) -> None:
    ctx.tx.entries += [Entry(topic=TOPIC), Entry(topic=ONE_TOPIC + hook.id)]


def _check_destination(ctx: Context, url: str) -> None:
    """An early word for the user. The check that counts is made as each delivery connects."""
    settings, target = ctx.setup.webhooks, Target.of(url)
    if not settings.allowed_addresses:
        raise PolicyNotAuthorized(
            "Webhooks are off. Have the operator set [webhooks] allowed_addresses."
        )
    if not settings.allows_port(target.port):
        ports = ", ".join(map(str, settings.allowed_ports))
        raise InvalidInput.because(f"the url's port is not allowed. Use one of: {ports}")
    with suppress(ValueError):  # It is a name.
        if not settings.allowed(target.host):
            raise InvalidInput.because(
                "the url's address is not allowed. Use another, or have the operator add it to "
                "[webhooks] allowed_addresses"
            )
