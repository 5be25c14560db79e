"""The `[xenapi]` section."""

from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import force_setattr

from quantum.model import Secret, Settings


class XenApiSettings(Settings, frozen=True, kw_only=True):
    url: str
    username: str = "root"
    password: Secret
    verify_tls: bool = True
    ca_certificate: Path | None = None
    timeout: float = 60  # A guest may take tens of seconds to give a NIC up.
    devices: dict[str, str]

    def __post_init__(self) -> None:
        force_setattr(self, "password", Secret(self.password))  # A keyword may be a plain string.
        if not _is_bare(self.url):
            # It is not repeated: it may hold a password.
            raise ValueError("url must be https://HOST or https://HOST:PORT, with no user or path")
        if self.ca_certificate and not (self.verify_tls and urlsplit(self.url).scheme == "https"):
            raise ValueError("ca_certificate is only used with an https url and verify_tls = true")
        if not 0 < self.timeout <= 3600:
            raise ValueError("timeout must be above 0 and at most 3600 seconds")
        if not self.devices:
            raise ValueError("devices must name at least one NIC or bond, as in physnet1:eth1")
        if len(set(self.devices.values())) < len(self.devices):
            raise ValueError("devices must give each physical network a different NIC or bond")


def _is_bare(url: str) -> bool:
    try:
        parts = urlsplit(url)
        reachable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return False
    extras = "@" in url or parts.path.strip("/") or parts.query or parts.fragment
    return bool(reachable and not extras)
