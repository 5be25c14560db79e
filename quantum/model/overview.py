"""What the status page and `quantum status` show. docs/status.md describes it."""

from msgspec import Struct


class RangeUsage(Struct, frozen=True, kw_only=True):
    network_type: str
    physical_network: str | None
    low: int
    high: int
    used: int
