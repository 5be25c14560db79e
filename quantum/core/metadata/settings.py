"""The `[metadata]` section."""

import ssl
from ipaddress import IPv4Address
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from quantum.hints import shown
from quantum.model import Secret, Settings


class Address(str):
    """Empty if the service is off."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if text.lower() in ("", "off"):
            return cls()
        try:
            address = IPv4Address(text)
        except ValueError:
            raise ValueError(f"{shown(text)} is no IPv4 address. Give one, or `off`") from None
        if address.packed[0] in (0, 127) or address.is_multicast or address.is_reserved:
            raise ValueError(f"guests cannot connect to {address}. Give a unicast address")
        return cls(address)


class Url(str):
    """With no final slash."""

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            parts = urlsplit(text)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not (valid and text.isascii() and text.isprintable()) or {*" @?#"} & {*text}:
            # It is not repeated, as it may hold a password.
            raise ValueError("it must look like http://HOST:8775, with no user and no query")
        return cls(parts.geturl().rstrip("/"))


class MetadataSettings(Settings, frozen=True):
    address: Address = Address("169.254.169.254")
    url: Url | None = None
    shared_secret: Secret | None = None
    ca_certificate: Path | None = None

    def __post_init__(self) -> None:
        if self.url and not self.address:
            raise ValueError("url is of no use while the service is off. Remove it")
        if (self.url is None) != (self.shared_secret is None):
            raise ValueError("url and shared_secret go together. Set both, or neither")
        if self.ca_certificate:
            if not (self.url or "").startswith("https:"):
                raise ValueError("ca_certificate needs a url that starts with https://")
            try:
                ssl.create_default_context(cafile=self.ca_certificate)
            except OSError as error:
                raise ValueError(f"ca_certificate cannot be loaded: {error}") from None
