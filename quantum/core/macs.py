"""Gives a port its MAC."""

import secrets

from sqlalchemy import bindparam, select

from quantum.core.context import Context
from quantum.db.tables import ports
from quantum.errors import MacAddressInUse, ServiceUnavailable

MAC_PREFIX = "fa:16:3e"

_WITH_MAC = select(ports.c.id).where(ports.c.mac_address == bindparam("mac")).limit(1)
_WITH_MAC_ON = _WITH_MAC.where(ports.c.network_id == bindparam("network_id"))


def free_mac(ctx: Context, network_id: str, wanted: str | None) -> str:
    """A chosen MAC must be new to its network. One of ours is new to all of them."""
    if wanted is not None:
        if ctx.tx.first(_WITH_MAC_ON, mac=wanted, network_id=network_id):
            raise MacAddressInUse(
                f"Unable to complete operation for network {network_id}. The mac address {wanted} "
                "is in use. Choose another mac_address, or leave it out."
            )
        return wanted
    for _ in range(32):
        mac = f"{MAC_PREFIX}:{secrets.token_bytes(3).hex(':')}"
        if not ctx.tx.first(_WITH_MAC, mac=mac):
            return mac
    raise ServiceUnavailable("Unable to generate an unused MAC. Give a mac_address.")
