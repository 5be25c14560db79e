"""The `[webhooks]` section, and which destinations it allows."""

from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import NamedTuple, Self

from quantum.hints import shown
from quantum.model import Settings

_MAPPED = IPv6Network("::ffff:0:0/96")
# The server's own services, and its cloud's metadata. A wider range does not take these in.
_GUARDED = tuple(
    map(ip_network, ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "::1/128", "fe80::/10"))
)


class Range(NamedTuple):
    network: IPv4Network | IPv6Network | None
    """None stands for the public Internet."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if text.lower() == "public":
            return cls(None)
        try:
            network = ip_network(text)
        except ValueError:
            raise ValueError(
                f"{shown(text)} must be an address, a range with no host bits like 192.0.2.0/24, "
                "or the word public. Names are not taken: it is their addresses that are checked"
            ) from None
        if isinstance(network, IPv6Network) and network.subnet_of(_MAPPED):
            raise ValueError(f"{shown(text)} is IPv4 written as IPv6. Write it like 192.0.2.0/24")
        return cls(network)

    def holds(self, address: IPv4Address | IPv6Address) -> bool:
        if self.network is None:
            inward = isinstance(address, IPv6Address) and (
                address.is_site_local or address.sixtofour or address.teredo
            )
            return address.is_global and not address.is_reserved and not inward
        widest = max((block.prefixlen for block in _GUARDED if address in block), default=0)
        return address in self.network and self.network.prefixlen >= widest


class WebhookSettings(Settings, frozen=True):
    allowed_addresses: tuple[Range, ...] = ()
    allowed_ports: tuple[int, ...] = ()
    """With none, any."""
    ca_certificate: Path | None = None
    timeout_seconds: float = 10
    give_up_seconds: float = 24 * 3600
    max_per_project: int = 10

    def __post_init__(self) -> None:
        if not all(0 < port < 65536 for port in self.allowed_ports):
            raise ValueError("allowed_ports must each be from 1 to 65535")
        if not 0 < self.timeout_seconds <= 60:
            raise ValueError("timeout_seconds must be above 0, and at most 60")
        if self.give_up_seconds < 0:
            raise ValueError("give_up_seconds must be 0 or more")
        if not 1 <= self.max_per_project <= 100:
            raise ValueError("max_per_project must be from 1 to 100")

    def allows_port(self, port: int) -> bool:
        return not self.allowed_ports or port in self.allowed_ports

    def allowed(self, text: str) -> str | None:
        """The address in the form to connect to, if it is allowed."""
        address = ip_address(text)
        if isinstance(address, IPv6Address):
            address = address.ipv4_mapped or address
        if address.is_unspecified or address.is_multicast:
            return None
        return str(address) if any(each.holds(address) for each in self.allowed_addresses) else None
