"""The `[esx]` section."""

import re
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import force_setattr

from quantum.model import Secret, Settings

# It becomes part of a port group's name, where vSphere limits the length and escapes some signs.
_PHYSICAL_NETWORK = re.compile(r"[A-Za-z0-9_.-]{1,40}")


class EsxSettings(Settings, frozen=True, kw_only=True):
    url: str
    username: str
    password: Secret
    switches: dict[str, str]
    """The standard or distributed switch for each physical network."""
    verify_tls: bool = True
    ca_certificate: Path | None = None
    timeout: float = 60
    """Seconds, for each request and each task."""

    def __post_init__(self) -> None:
        force_setattr(self, "password", Secret(self.password))  # A keyword may be a plain string.
        if not _is_https(self.url):
            # The value is not repeated: it may hold a password.
            raise ValueError("url must look like https://vcenter.example.com, with no login in it")
        if self.ca_certificate and not self.verify_tls:
            raise ValueError("ca_certificate has no effect when verify_tls is false. Remove one")
        if not 0 < self.timeout <= 3600:
            raise ValueError("timeout must be above 0, and at most 3600 seconds")
        if not self.switches:
            raise ValueError("switches must name at least one switch, as in physnet1:vSwitch0")
        if len(set(self.switches.values())) < len(self.switches):
            raise ValueError(
                "switches gives two physical networks one switch, where their VLANs would mix"
            )
        for name in self.switches:
            if not _PHYSICAL_NETWORK.fullmatch(name):
                raise ValueError(
                    f"switches names the physical network {name!r}, which cannot be part of a "
                    "port group's name. Use up to 40 letters, digits, dots, dashes and underscores"
                )


def _is_https(url: str) -> bool:
    try:
        parts = urlsplit(url)
        extras = "@" in url or parts.query or parts.fragment or parts.port == 0
    except ValueError:
        return False
    return parts.scheme == "https" and bool(parts.hostname) and not extras
