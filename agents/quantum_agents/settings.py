"""The `[agent]` section of the config file."""

import re
import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Self

from msgspec import field
from msgspec.structs import force_setattr

from quantum import loader
from quantum.cli.logs import Level
from quantum.hints import shown
from quantum.model import Secret, Settings

# The kernel's rule, less what is not printable ASCII.
_DEVICE_NAME = re.compile(r"(?!\.\.?$)(?:(?![/:%])[!-~]){1,15}")


class DeviceName(str):
    @classmethod
    def parse(cls, text: str) -> Self:
        if not _DEVICE_NAME.fullmatch(text):
            raise ValueError(
                f"{shown(text)} cannot be a device's name, "
                "which has 1 to 15 characters and no space, '/', ':' or '%'"
            )
        return cls(text)


class HostAddress(str):
    @classmethod
    def parse(cls, text: str) -> Self:
        with suppress(ValueError):
            address = ip_address(text)
            if not (
                address.is_unspecified or address.is_multicast or address.is_loopback or "%" in text
            ):
                return cls(address)
        raise ValueError(f"{shown(text)} must be one of this host's addresses, like 192.0.2.11")


class AgentSettings(Settings, frozen=True):
    server: tuple[str, ...]
    token: Secret
    host: str = field(default_factory=socket.gethostname)
    switch: str = "linuxbridge"
    state_dir: Path = Path("/var/lib/quantum-agent")
    uplinks: dict[str, DeviceName] = field(default_factory=dict)
    tunnel_address: HostAddress | None = None
    network_host: bool = False
    ca_certificate: str = ""
    hypervisor: str = "libvirt"
    log_level: Level = "info"

    def __post_init__(self) -> None:
        for key in ("token", "host", "switch", "hypervisor"):
            value = getattr(self, key)
            if not value:
                raise ValueError(f"{key} must be one word, but is empty")
            if re.search(r"\s", value):
                raise ValueError(f"{key} must be one word, with any comment on a line of its own")
        force_setattr(self, "switch", loader.spelt(loader.SWITCHES, self.switch))
        force_setattr(self, "hypervisor", loader.spelt(loader.VIF_DRIVERS, self.hypervisor))
        devices = list(self.uplinks.values())
        if shared := [device for device in devices if devices.count(device) > 1]:
            raise ValueError(
                f"uplinks gives {shared[0]} to two physical networks, whose VLANs would then be "
                "joined. Give each its own device"
            )
