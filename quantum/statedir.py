"""The server's state folder. Whoever can read it is an admin."""

import fcntl
import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from quantum.errors import ConfigError
from quantum.files import write_atomically

_CLOUDS = """\
# For openstack, its SDK and OpenTofu: OS_CLIENT_CONFIG_FILE=<this file> OS_CLOUD=quantum
# The server rewrites this file each time it starts. Edit a copy.
clouds:
  quantum:
    auth_type: v3token
    auth:
      auth_url: {url}
      domain_id: default
      token: {token}
"""
_CLOUDS_BESIDE_KEYSTONE = """\
# This server leaves Identity to Keystone, so use Keystone's clouds.yaml. This one is for when
# Keystone is away. It has no catalogue, so OpenTofu and the quota commands cannot use it.
clouds:
  quantum:
    auth_type: admin_token
    auth:
      endpoint: {url}
      token: {token}
"""


def default_path() -> Path:
    return Path(os.getenv("XDG_STATE_HOME") or Path.home() / ".local/state") / "quantum"


@dataclass(frozen=True)
class StateFolder:
    path: Path

    @property
    def database(self) -> Path:
        return self.path / "quantum.db"

    @property
    def certificate(self) -> Path:
        return self.path / "server.crt"

    @property
    def key(self) -> Path:
        return self.path / "server.key"

    @property
    def name(self) -> str:
        """Tells this folder from those of the other servers on one database."""
        return f"{socket.gethostname()}:{self.path.resolve()}"

    def make(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise self._unusable(error) from None

    @contextmanager
    def taken(self) -> Iterator[None]:
        """A second server here would point the folder's clients away from the first."""
        self.make()
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(
                    f"The server at {self.address()[0]} is using the state folder {self.path}. "
                    "Stop it, or give this one another --state-dir."
                ) from None
            yield
        finally:
            os.close(descriptor)

    def admin_token(self) -> str:
        """Empty if there is none."""
        return self._read("admin.token")

    def address(self) -> tuple[str, Path | None]:
        """The server's last URL, empty if it has never run, and the certificate to trust there."""
        try:
            saved = json.loads(self._read("server.json"))
            return saved["url"], saved["certificate"] and Path(saved["certificate"])
        except (ValueError, LookupError, TypeError):
            return "", None

    def database_is_elsewhere(self) -> bool:
        """Whether the config of the last server here named a database."""
        try:
            return bool(json.loads(self._read("server.json"))["database_is_elsewhere"])
        except (ValueError, LookupError, TypeError):
            return False

    def save_admin_token(self, token: str) -> None:
        self.write("admin.token", f"{token}\n")
        self._write_clouds()

    def save_address(
        self, url: str, certificate: Path | None, auth: str, database: str | None
    ) -> None:
        saved = {"url": url, "certificate": certificate and str(certificate), "auth": auth}
        self.write("server.json", json.dumps(saved | {"database_is_elsewhere": bool(database)}))
        self._write_clouds()

    def write(self, name: str, content: str | bytes, mode: int = 0o600) -> None:
        try:
            write_atomically(self.path / name, content, mode)
        except OSError as error:
            raise self._unusable(error) from None

    def _write_clouds(self) -> None:
        url, certificate = self.address()
        if url:
            form = _CLOUDS_BESIDE_KEYSTONE
            if json.loads(self._read("server.json")).get("auth") != "keystone":
                form, url = _CLOUDS, f"{url.rstrip('/')}/identity/v3"
            # A JSON string is a YAML string, whatever it holds.
            text = form.format(url=json.dumps(url), token=json.dumps(self.admin_token()))
            trust = f"    cacert: {json.dumps(str(certificate))}\n" if certificate else ""
            self.write("clouds.yaml", text + trust)

    def _read(self, name: str) -> str:
        try:
            return (self.path / name).read_text("utf-8-sig", errors="replace").strip()
        except FileNotFoundError:
            return ""
        except OSError as error:
            raise self._unusable(error) from None

    def _unusable(self, error: OSError) -> ConfigError:
        return ConfigError(
            f"Cannot use the state folder {self.path}: {error.strerror}. "
            "Run as its owner, or name another with --state-dir."
        )
