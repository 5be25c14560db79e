"""The `[server]` section."""

import ipaddress
from pathlib import Path
from typing import Literal, NamedTuple, Self
from urllib.parse import urlsplit

import msgspec

from quantum.cli.logs import Level
from quantum.config import Config
from quantum.errors import ConfigError
from quantum.hints import shown
from quantum.model import Settings
from quantum.model.dhcp import Domain
from quantum.model.routing import Mode
from quantum.statedir import StateFolder, default_path


class Listen(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.strip().rpartition(":")
        bare_ipv6 = ":" in host and not host.startswith("[")
        if not host or bare_ipv6 or not port.isdecimal() or len(port) > 5 or int(port) > 65535:
            raise ValueError(f"{shown(text)} must be HOST:PORT, like 127.0.0.1:9696 or [::1]:9696")
        return cls(host.strip("[]"), int(port))

    @property
    def is_wildcard(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_unspecified
        except ValueError:
            return False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Url(str):
    @classmethod
    def parse(cls, text: str) -> Self:
        parts = urlsplit(text)
        if parts.scheme not in ("http", "https") or not parts.hostname or len(text.split()) > 1:
            raise ValueError(f"{shown(text)} must look like https://HOST:9696")
        return cls(text.rstrip("/").removesuffix("/v2.0"))


class ServerSettings(Settings, frozen=True):
    listen: Listen = Listen("127.0.0.1", 9696)
    public_url: Url | None = None
    state_dir: Path = msgspec.field(default_factory=default_path)
    database: str | None = None
    plugins: tuple[str, ...] = ("basic_vlan",)
    listeners: tuple[str, ...] = ()
    auth: Literal["tokens", "keystone"] = "tokens"
    tls_certificate: Path | None = None
    tls_key: Path | None = None
    allow_plain_http: bool = False
    agent_down_seconds: float = 30
    keep_changes_seconds: float = 3600
    keep_unheard_seconds: float = 7 * 24 * 3600
    keep_history_days: float = 90
    dns_domain: Domain = Domain("internal")
    default_router_mode: Mode = "distributed"
    members_choose_router_mode: bool = True
    require_port_filter: bool = False
    log_level: Level = "info"

    def __post_init__(self) -> None:
        if not self.plugins:
            raise ValueError("plugins is empty. `quantum plugins` lists those that you can enable")
        for names in (self.plugins, self.listeners):
            lowered = [name.lower() for name in names]
            if twice := [name for name in lowered if lowered.count(name) > 1]:
                raise ValueError(f"'{twice[0]}' is enabled twice. Name it once")
        if (self.tls_certificate is None) != (self.tls_key is None):
            raise ValueError("tls_certificate and tls_key go together. Set both, or neither")
        if self.agent_down_seconds < 1:
            raise ValueError("agent_down_seconds must be 1 or more")
        if not 1 <= self.keep_changes_seconds <= self.keep_unheard_seconds:
            raise ValueError("keep_changes_seconds must be from 1 to keep_unheard_seconds")
        if self.keep_history_days < 0:
            raise ValueError("keep_history_days must be 0 or more")

    @property
    def folder(self) -> StateFolder:
        return StateFolder(self.state_dir)


def read_settings(
    config: Config, state_dir: Path | None = None, listen: str | None = None
) -> ServerSettings:
    """The file's settings, under those of the command line."""
    settings = config.section("server", ServerSettings)
    if state_dir is not None:
        settings = msgspec.structs.replace(settings, state_dir=state_dir.absolute())
    if listen is not None:
        try:
            settings = msgspec.structs.replace(settings, listen=Listen.parse(listen))
        except ValueError as error:
            raise ConfigError(f"--listen: {error}.") from None
    return settings
