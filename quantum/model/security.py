"""Security groups and their rules, as users write them. Hosts get `quantum.model.filters`."""

from typing import ClassVar

from quantum.model.resources import Owned

MOST_RULES = 20_000  # In a project, whatever the settings. A host takes seconds to load so many.


class SecurityGroupRule(Owned, frozen=True, kw_only=True):
    security_group_id: str
    direction: str
    ethertype: str = "IPv4"
    protocol: str | None = None
    """A name or a number."""
    port_range_min: int | None = None
    """Or the ICMP type."""
    port_range_max: int | None = None
    """Or the ICMP code."""
    remote_ip_prefix: str | None = None
    remote_group_id: str | None = None
    meaning: str = ""
    """The same for all ways to write one rule."""

    _internal: ClassVar = ("meaning",)


class SecurityGroup(Owned, frozen=True, kw_only=True):
    default_of: str | None = None
    """Its project, if it is the group that a port gets unless it names others."""
    rules: tuple[SecurityGroupRule, ...] = ()
    """Empty in an event: each rule has its own."""

    _internal: ClassVar = ("default_of", "rules")
