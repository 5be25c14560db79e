"""Who has held an address."""

from msgspec import Struct

DEFAULT_LIMIT, MAX_LIMIT = 100, 10_000


class Tenure(Struct, frozen=True, kw_only=True):
    """A time in which an address had one holder. Of a floating IP, the port is its target."""

    ip_address: str
    network_id: str
    subnet_id: str
    project_id: str
    floatingip_id: str | None
    fixed_ip_address: str | None
    port_id: str | None
    port_name: str | None
    mac_address: str | None
    device_id: str | None
    device_owner: str | None
    since: str
    until: str | None
    """None while it lasts."""


class History(Struct, frozen=True, kw_only=True):
    tenures: list[Tenure]
    """The latest first."""
    more: bool
    """Whether the limit cut off earlier ones."""
    kept_days: float
    """For how long a tenure is known after its end."""
