"""The fields by which users shape DHCP and DNS."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import select

from quantum.core.context import Context
from quantum.core.fields import Field, Values, constant
from quantum.core.kinds import (
    Choice,
    Dictionary,
    Kind,
    ListOf,
    Nullable,
    Object,
    Schema,
    Text,
)
from quantum.core.owned import editable
from quantum.db.tables import networks, ports
from quantum.hints import shown
from quantum.model import Port
from quantum.model.dhcp import ADDRESS_NAME, Domain, host_name, option_code, understood, values_of
from quantum.model.resources import DhcpOption

MAX_OPTIONS = 32

NETWORKS_DOMAIN = (
    select(networks.c.dns_domain).where(networks.c.id == ports.c.network_id).label("dns_domain")
)
"""A column to read with a port, which spares each request for one a statement."""


class _Name(Kind):
    def schema(self, reply: bool) -> Schema:
        return {**Text().schema(reply), "examples": ["web-1"]}

    def parse(self, value: Any) -> str:
        text = Text().parse(value)
        return text and host_name(text)


class _Domain(Kind):
    def schema(self, reply: bool) -> Schema:
        return {**Text().schema(reply), "examples": ["example.org."]}

    def parse(self, value: Any) -> str:
        if not (text := Text().parse(value)):
            return ""
        domain = f"{Domain.parse(text)}."
        if not text.endswith("."):
            raise ValueError(f"{shown(text)} is not a FQDN. End it with a dot: {domain!r}")
        return domain


class _Edit(NamedTuple):
    key: tuple[int, int]
    """The IP version and the code, since an option has a name as well as a number."""
    option: DhcpOption | None


def _edit(**given: Any) -> _Edit:
    if not {"opt_name", "opt_value"} <= given.keys():
        raise ValueError(f"{shown(given)} is incomplete. Give opt_name and opt_value")
    version = given.get("ip_version", 4)
    key = version, option_code(given["opt_name"], version)
    if given["opt_value"] is None:
        return _Edit(key, None)
    understood(option := DhcpOption(**given))
    return _Edit(key, option)


class _Edits(ListOf):
    def parse(self, value: Any) -> tuple[_Edit, ...]:
        edits = super().parse(value)
        keys = [edit.key for edit in edits]
        for key, raw in zip(keys, value, strict=True):
            if keys.count(key) > 1:
                raise ValueError(
                    f"option {key[1]} ({raw['opt_name']}) is there twice. Give it once"
                )
        return edits


def _assignment(port: Port) -> list[dict[str, str]]:
    found = []
    for address in (each.ip_address for each in port.fixed_ips):
        name = port.dns_name or ADDRESS_NAME + address.replace(".", "-").replace(":", "-")
        found.append(
            {"ip_address": address, "hostname": name, "fqdn": f"{name}.{port.dns_domain}."}
        )
    return found


_KEYS = {"opt_name": Text(64), "opt_value": Nullable(Text()), "ip_version": Choice((4, 6))}
_OPTIONS = Nullable(_Edits(Object(_edit, _KEYS, all_required=False), 2 * MAX_OPTIONS), ())

NETWORK_FIELDS = (editable("dns_domain", Nullable(_Domain(), ""), default=""),)
PORT_FIELDS = (
    editable("dns_name", Nullable(_Name(), ""), default=""),
    Field(
        "dns_assignment",
        ListOf(Dictionary(), most=1000),
        get=_assignment,
        shows=[dict.fromkeys(("ip_address", "hostname", "fqdn"), str)],
    ),
    editable("extra_dhcp_opts", _OPTIONS, default=()),
)
# Neutron's extension has these for an outside DNS service, and Quantum feeds none.
FLOATING_IP_FIELDS = (constant("dns_name", Text(), ""), constant("dns_domain", Text(), ""))


def domain_of(ctx: Context, network_domain: str) -> str:
    return network_domain.removesuffix(".") or str(ctx.setup.dns_domain)


def with_domains(ctx: Context, found: Sequence[Port]) -> list[Port]:
    """For ports that were read with `NETWORKS_DOMAIN`."""
    return [replace(port, dns_domain=domain_of(ctx, port.dns_domain)) for port in found]


def merged(record: Port | None, values: Values) -> Values:
    """A request's values for a port, as they are to be stored. Options that it omits stay."""
    if "extra_dhcp_opts" not in values:
        return values
    options: dict[tuple[int, int], DhcpOption | None] = {
        (each.ip_version, option_code(each.opt_name, each.ip_version)): each
        for each in (record.extra_dhcp_opts if record else ())
    }
    options.update(values["extra_dhcp_opts"])
    kept = tuple(filter(None, options.values()))
    if len(kept) > MAX_OPTIONS:
        raise _OPTIONS.refusal(
            "extra_dhcp_opts",
            f"the port would have {len(kept)} options. Keep to {MAX_OPTIONS}: "
            "a null opt_value removes one",
        )
    try:
        values_of(kept)
    except ValueError as error:
        raise _OPTIONS.refusal("extra_dhcp_opts", str(error)) from None
    return {**values, "extra_dhcp_opts": kept}
