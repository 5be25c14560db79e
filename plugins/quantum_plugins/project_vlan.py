"""Gives each project, when it first needs them, a VLAN and a subnet that no other project has."""

from collections.abc import Mapping, Sequence
from typing import Any

from quantum.errors import ApiError, ConfigError
from quantum.model import Host, Network
from quantum.plugin import Transaction
from quantum_plugins.basic_vlan import BasicVlan
from quantum_plugins.flat_dhcp import Range

_PROJECT, _TAG = "admin", "project_vlan"


class ProjectVlan(BasicVlan):
    """A VLAN, a gateway and a subnet of one range for each project, as Nova's VLAN manager gave.

    The range is kept as a subnet pool, so the core hands out its blocks and takes them back.
    """

    class Settings(BasicVlan.Settings, frozen=True):
        fixed_range: Range = Range("10.0.0.0/8")
        network_size: int = 256

        def __post_init__(self) -> None:
            super().__post_init__()
            whole, size = self.fixed_range, self.network_size
            if whole.is_multicast or whole.is_loopback or whole.is_reserved or not int(whole[0]):
                raise ValueError("fixed_range must be addresses for hosts, like 10.0.0.0/8")
            if not 8 <= size <= whole.num_addresses or size & (size - 1):
                raise ValueError(
                    f"network_size must be a power of two from 8 to {whole.num_addresses}, "
                    "which is all of fixed_range"
                )

    settings: Settings
    section = "project_vlan"

    def choose_networks(self, tx: Transaction, project_id: str, host: Host) -> Sequence[Network]:
        own = (each for each in tx.networks(project_id) if each.project_id == project_id)
        return [each for each in own if not each.external] or [tx.auto_allocate(project_id)]

    def subnet_pool(self, tx: Transaction) -> str:
        """It is made at first use, so that until then the range can be changed at will."""
        if not (pool := _pool(tx)):
            tx.lock("pool")
            named = {"name": _TAG, "tags": [_TAG], **self._pool_fields()}
            pool = _pool(tx) or tx.create("subnetpool", _PROJECT, named)
        return str(pool["id"])

    def prepare(self, tx: Transaction) -> None:
        if not (pool := _pool(tx)):
            return
        try:
            tx.update("subnetpool", pool["id"], self._pool_fields())
        except ApiError as error:
            if error.type != "IllegalSubnetPoolPrefixUpdate":
                raise ConfigError(f"Cannot set up [project_vlan]: {error}") from None
            raise ConfigError(
                f"[project_vlan] fixed_range was {', '.join(pool['prefixes'])}, and can only grow. "
                f"Put that back. To move it, delete the subnet pool {pool['id']} first."
            ) from None

    def _pool_fields(self) -> dict[str, Any]:
        length = 33 - self.settings.network_size.bit_length()
        lengths = {f"{bound}_prefixlen": length for bound in ("min", "default", "max")}
        return {"prefixes": [str(self.settings.fixed_range)], **lengths}


def _pool(tx: Transaction) -> Mapping[str, Any] | None:
    return next(iter(tx.find("subnetpool", {"project_id": _PROJECT, "tags": _TAG})), None)
