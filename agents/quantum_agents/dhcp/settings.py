"""The `[dhcp]` section of the config file."""

from contextlib import suppress
from ipaddress import ip_address
from typing import Self

from quantum.hints import shown
from quantum.model import Settings

_SHORTEST_LEASE, _LONGEST_LEASE = 120, 365 * 86400  # dnsmasq lengthens a shorter one unasked.


class Resolver(str):
    @classmethod
    def parse(cls, text: str) -> Self:
        with suppress(ValueError):
            address = ip_address(text)
            if not (address.is_unspecified or address.is_multicast or "%" in text):
                return cls(address)
        raise ValueError(f"{shown(text)} must be a name server's address, like 192.0.2.53")


class DhcpSettings(Settings, frozen=True):
    lease_seconds: int = 86400
    resolvers: tuple[Resolver, ...] = ()

    def __post_init__(self) -> None:
        if not _SHORTEST_LEASE <= self.lease_seconds <= _LONGEST_LEASE:
            raise ValueError(f"lease_seconds must be from {_SHORTEST_LEASE} to {_LONGEST_LEASE}")
