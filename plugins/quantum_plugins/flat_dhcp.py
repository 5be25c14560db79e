"""One shared network from a configured range, on a bridge that the agents make."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from quantum import model
from quantum.errors import ApiError, ConfigError, InvalidInput, NoNetworkAvailable
from quantum.model import Binding, Host, HostBridge, Network, Port, Segment
from quantum.plugin import Plugin, SegmentRequest, Transaction

log = logging.getLogger(__name__)

_PROJECT = "admin"
_GUESTS, _PUBLIC = "flat_dhcp", "flat_dhcp:public"  # Tags, by which it knows what it made.
_ROUTER = {"name": _GUESTS, "tags": [_GUESTS]}
Json = Mapping[str, Any]


class Name(str):
    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,14}", text):
            raise ValueError(f"{text!r} must be 1 to 15 letters, digits, '.', '-' and '_'")
        return cls(text)


class Range(IPv4Network):
    @classmethod
    def parse(cls, text: str) -> Self:
        with suppress(ValueError):
            if (found := cls(text)).prefixlen <= 29:
                return found
        raise ValueError(f"{text!r} must be IPv4, /29 or wider, with no host bits: 10.0.0.0/24")


class Address(IPv4Address):
    @classmethod
    def parse(cls, text: str) -> Self:
        with suppress(ValueError):
            return cls(text)
        raise ValueError(f"{text!r} must be an IPv4 address, like 203.0.113.1")


class Pool(NamedTuple):
    start: Address
    end: Address

    @classmethod
    def parse(cls, text: str) -> Self:
        with suppress(ValueError):
            start, end = (Address(part.strip()) for part in text.split("-"))
            return cls(start, end)
        raise ValueError(f"{text!r} must be written like 203.0.113.10-203.0.113.99")


class FlatDhcp(Plugin):
    """Every guest on one shared network, with DHCP, a gateway and NAT on its own host.

    The guests' physical network has the bridge's name.
    """

    class Settings(model.Settings, frozen=True):
        flat_interface: Name
        fixed_range: Range
        bridge: Name = Name("br100")
        public_range: Range | None = None
        public_gateway: Address | None = None
        public_pool: Pool | None = None
        public_physical_network: str | None = None

        def __post_init__(self) -> None:
            if self.bridge in (self.flat_interface, self.public_physical_network or "public"):
                raise ValueError("bridge has the name of the interface or of the public network")
            if self.public_range and self.public_range.overlaps(self.fixed_range):
                raise ValueError("public_range overlaps fixed_range. Give guests another range")
            for key in ("public_gateway", "public_pool", "public_physical_network"):
                if getattr(self, key) and not self.public_range:
                    raise ValueError(f"{key} needs public_range. Set that too")
            if self.public_gateway and self.public_gateway not in (self.public_range or ()):
                raise ValueError("public_gateway must be in public_range")
            if (pool := self.public_pool) and (whole := self.public_range):
                if not whole[0] < pool.start <= pool.end < whole[-1]:
                    raise ValueError(f"public_pool must run upwards, within {whole[1]}-{whole[-2]}")
                if pool.start <= (gateway := self.public_gateway or whole[1]) <= pool.end:
                    raise ValueError(
                        f"public_pool holds the gateway, {gateway}. Leave that address out, or "
                        "set public_gateway"
                    )

    settings: Settings

    def allocate(
        self, tx: Transaction, network: Network, wanted: SegmentRequest
    ) -> Sequence[Segment]:
        if wanted.network_type not in (None, "flat"):
            raise InvalidInput.because("flat_dhcp takes no provider:network_type but flat")
        if wanted.physical_network is None:
            raise NoNetworkAvailable(
                "Unable to create the network. With flat_dhcp, every guest is on the one shared "
                "network. Use that, or have the operator list another plugin first."
            )
        return [Segment(network_type="flat", physical_network=wanted.physical_network)]

    def host_bridge(self, segment: Segment) -> HostBridge | None:
        if segment.physical_network != self.settings.bridge:
            return None
        return HostBridge(
            name=str(self.settings.bridge), interface=str(self.settings.flat_interface)
        )

    def bind(self, tx: Transaction, port: Port, network: Network, host: Host) -> Binding:
        if host.runs_services:
            own = {made.name: made.name for made in self._bridges(network)}
            host = replace(host, uplinks=host.uplinks | own, bridges=host.bridges | own)
        return super().bind(tx, port, network, host)

    def choose_networks(self, tx: Transaction, project_id: str, host: Host) -> Sequence[Network]:
        return [each for each in tx.networks(project_id) if self._bridges(each)]

    def prepare(self, tx: Transaction) -> None:
        tx.lock("prepare")
        try:
            self._route(tx, self._guests(tx), self._public(tx))
        except ApiError as error:
            if error.type != "FlatNetworkInUse":
                raise ConfigError(f"Cannot set up [flat_dhcp]: {error}") from None
            # To stop here would keep the hosts from ever confirming the old network's removal.
            log.warning("[flat_dhcp] will be set up at a later start of the server. %s", error)

    def _bridges(self, network: Network) -> list[HostBridge]:
        return [*filter(None, map(self.host_bridge, network.segments))]

    def _guests(self, tx: Transaction) -> Json:
        fields = {"name": "flat_dhcp", "shared": True}
        network = _network(tx, _GUESTS, "bridge", self.settings.bridge, fields)
        if network["provider:plugin"] != "flat_dhcp":
            raise ConfigError(
                f"[flat_dhcp] bridge names the physical network of network {network['id']}, which "
                "is another plugin's. Choose another name."
            )
        return _subnet(tx, network, "fixed_range", self.settings.fixed_range, {})

    def _public(self, tx: Transaction) -> str | None:
        """The external network that the config describes, if it does."""
        settings = self.settings
        if settings.public_range is None:
            return None
        physical = settings.public_physical_network or "public"
        default = not tx.find("network", {"is_default": True})
        fields = {"name": "public", "router:external": True, "is_default": default}
        network = _network(tx, _PUBLIC, "public_physical_network", physical, fields)
        given: dict[str, Any] = {}
        if settings.public_gateway:
            given["gateway_ip"] = str(settings.public_gateway)
        if pool := settings.public_pool:
            given["allocation_pools"] = [{"start": str(pool.start), "end": str(pool.end)}]
        fields = {"enable_dhcp": False, **given}
        subnet = _subnet(tx, network, "public_range", settings.public_range, fields)
        tx.update("subnet", subnet["id"], given)
        return str(network["id"])

    def _route(self, tx: Transaction, subnet: Json, public_id: str | None) -> None:
        if subnet["gateway_ip"] is None:  # An admin has chosen so.
            return
        routers = tx.find("router", {"project_id": _PROJECT, "tags": _GUESTS})
        at_gateway = {"fixed_ips": f"ip_address={subnet['gateway_ip']}"}
        holders = tx.find("port", {"network_id": subnet["network_id"], **at_gateway})
        if holders:
            routers = tx.find("router", {"id": holders[0]["device_id"]})
        else:
            routers = routers[:1] or [tx.create("router", _PROJECT, _ROUTER)]
            tx.add_router_interface(routers[0]["id"], subnet["id"])
        for router in routers:
            now = (router["external_gateway_info"] or {}).get("network_id")
            defaults = (each["id"] for each in tx.find("network", {"is_default": True}))
            wanted = public_id or now or next(defaults, None)
            if wanted is None:
                log.warning(
                    "[flat_dhcp] has no way out for guests. Set public_range, or give the router "
                    "%s an external gateway.",
                    router["id"],
                )
            elif wanted != now:
                tx.update("router", router["id"], {"external_gateway_info": {"network_id": wanted}})


def _network(tx: Transaction, tag: str, key: str, physical: str, fields: Json) -> Json:
    place = {"provider:network_type": "flat", "provider:physical_network": str(physical)}
    if found := tx.find("network", place):
        return found[0]
    for other in tx.find("network", {"project_id": _PROJECT, "tags": tag}):
        raise _changed(key, other["provider:physical_network"], f"network {other['id']}")
    return tx.create("network", _PROJECT, {**fields, **place, "tags": [tag]})


def _subnet(tx: Transaction, network: Json, key: str, cidr: Range, fields: Json) -> Json:
    place = {"network_id": network["id"], "ip_version": 4}
    if found := tx.find("subnet", {**place, "cidr": str(cidr)}):
        return found[0]
    for other in tx.find("subnet", place):
        raise _changed(key, other["cidr"], f"subnet {other['id']}")
    named = {"name": network["name"], "cidr": str(cidr)}
    return tx.create("subnet", _PROJECT, {**fields, **place, **named})


def _changed(key: str, before: str, what: str) -> ConfigError:
    return ConfigError(
        f"[flat_dhcp] {key} was {before} when the {what} was made. Put that back. To change it, "
        f"delete the {what} first."
    )
