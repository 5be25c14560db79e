"""The `[nova]` section. Its keys have the names that they have in Neutron's."""

import ssl
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from quantum.model import Secret, Settings


class NovaSettings(Settings, frozen=True):
    auth_url: str
    username: str
    password: Secret
    auth_type: Literal["password"] = "password"
    project_name: str = "service"
    user_domain_name: str = "Default"
    project_domain_name: str = "Default"
    region_name: str | None = None
    endpoint_type: Literal["public", "internal", "admin"] = "public"
    endpoint_override: str | None = None
    cafile: Path | None = None
    timeout: float = 30

    def __post_init__(self) -> None:
        for key in ("auth_url", "endpoint_override"):
            if (url := getattr(self, key)) is not None and not _is_url(url):
                # It is not repeated, as it may hold a password.
                raise ValueError(f"{key} must look like https://HOST:PORT/PATH, with no user")
        if self.endpoint_override and (self.region_name or self.endpoint_type != "public"):
            raise ValueError(
                "endpoint_override takes the catalogue's place, so region_name and endpoint_type "
                "would do nothing. Remove those, or it"
            )
        if not 0 < self.timeout <= 600:
            raise ValueError("timeout must be above 0 and at most 600 seconds")
        if self.cafile:
            try:
                ssl.create_default_context(cafile=self.cafile)
            except OSError as error:
                raise ValueError(f"cafile cannot be loaded: {error}") from None


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        located = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return located and not {*" @?#"} & {*text}
