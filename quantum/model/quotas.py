"""The `[quotas]` section: how much of each thing a project may have, unless an admin says."""

from quantum.model.security import MOST_RULES
from quantum.model.settings import Settings

NO_LIMIT = -1


class QuotaSettings(Settings, frozen=True):
    """The defaults are Neutron's, which has no `shared_ip`."""

    network: int = 100
    subnet: int = 100
    subnetpool: int = NO_LIMIT
    port: int = 500
    shared_ip: int = 50
    """Addresses that the project's ports hold on other projects' networks."""
    router: int = 10
    floatingip: int = 50
    security_group: int = 10
    security_group_rule: int = 100

    def __post_init__(self) -> None:
        for name in KINDS:
            if not NO_LIMIT <= getattr(self, name) <= highest(name):
                raise ValueError(f"{name} must be from 0 to {highest(name)}, or -1 for no limit")


KINDS: tuple[str, ...] = QuotaSettings.__struct_fields__
UNCOUNTED = {"rbac_policy": 10}
"""Neutron's defaults for what cannot be made here. They limit nothing, so they are no settings.
The API still shows and stores them, as Terraform's provider sends one with every quota."""
API_KINDS = (*KINDS, *UNCOUNTED)


def highest(kind: str) -> int:
    """The highest default. No project has more, whatever its own limit."""
    return MOST_RULES if kind == "security_group_rule" else 2**31 - 1
