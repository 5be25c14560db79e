"""The server's state folder. Whoever can read it is an admin."""

import errno
import fcntl
import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from quantum.errors import ConfigError
from quantum.files import write_atomically

FORMAT = 1
"""Of the folder, apart from its database. A server leaves a later one untouched."""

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


class _Version(msgspec.Struct):
    format: int = FORMAT


class _Saved(_Version):
    """`server.json`: how the last server here ran."""

    url: str = ""
    certificate: str | None = None
    auth: str = ""
    database_is_elsewhere: bool = False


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
        self._saved()

    def refuse_lost_database(self) -> None:
        """SQLite would begin a new one, and delete the log that holds the latest writes."""
        saved = self._saved()
        if saved.url and not saved.database_is_elsewhere:
            # SQLite takes a file of one byte for an empty one too.
            if self.database.exists() and self.database.stat().st_size > 1:
                return
            raise ConfigError(
                f"A server has run here, but its database {self.database} is missing or empty. Put "
                "it back, or run `quantum db restore`. To start with nothing, delete "
                f"{self.path / 'server.json'}."
            )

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
        saved = self._saved()
        return saved.url, Path(saved.certificate) if saved.certificate else None

    def database_is_elsewhere(self) -> bool:
        """Whether the config of the last server here named a database."""
        return self._saved().database_is_elsewhere

    def save_admin_token(self, token: str) -> None:
        self.write("admin.token", f"{token}\n")
        self._write_clouds()

    def save_address(
        self, url: str, certificate: Path | None, auth: str, database: str | None
    ) -> None:
        saved = _Saved(FORMAT, url, str(certificate) if certificate else None, auth, bool(database))
        self.write("server.json", json.dumps(msgspec.structs.asdict(saved)))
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
            if self._saved().auth != "keystone":
                form, url = _CLOUDS, f"{url.rstrip('/')}/identity/v3"
            # A JSON string is a YAML string, whatever it holds.
            text = form.format(url=json.dumps(url), token=json.dumps(self.admin_token()))
            trust = f"    cacert: {json.dumps(str(certificate))}\n" if certificate else ""
            self.write("clouds.yaml", text + trust)

    def _saved(self) -> _Saved:
        """A damaged one counts as none: the next server writes it again."""
        try:
            found = json.loads(self._read("server.json"))
            if (version := msgspec.convert(found, _Version).format) > FORMAT:
                raise ConfigError(
                    f"A newer release has used the state folder {self.path}: it has format "
                    f"{version}, and this one knows up to {FORMAT}. Install that release."
                )
            return msgspec.convert(found, _Saved)
        except (ValueError, RecursionError, msgspec.ValidationError):
            return _Saved()

    def _read(self, name: str) -> str:
        try:
            return (self.path / name).read_text("utf-8-sig", errors="replace").strip()
        except FileNotFoundError:
            return ""
        except OSError as error:
            raise self._unusable(error) from None

    def _unusable(self, error: OSError) -> ConfigError:
        mends = {errno.ENOSPC: "Free some space there", errno.EROFS: "Mount it for writing"}
        mend = mends.get(error.errno or 0, "Run as its owner")
        return ConfigError(
            f"Cannot use the state folder {self.path}: {error.strerror}. "
            f"{mend}, or name another with --state-dir."
        )
