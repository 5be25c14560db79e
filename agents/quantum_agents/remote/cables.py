"""Remembers which cables this agent pulled, as it must put back those and no others."""

from collections.abc import Set
from pathlib import Path

import msgspec

from quantum.errors import ConfigError, PlugError
from quantum.files import decoded, write_atomically
from quantum_agents.remote.plan import Cable


class Cables:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "pulled.json"
        self.pulled: frozenset[Cable] = frozenset()

    def open(self) -> None:
        try:
            self.pulled = decoded(self._path.read_bytes(), frozenset[Cable])
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"{self._path} cannot be read: {error}. Restore it, or delete it and reconnect "
                "by hand the NICs of ports that had admin_state_up false."
            ) from None

    def save(self, pulled: Set[Cable]) -> None:
        if pulled == self.pulled:
            return
        try:
            write_atomically(self._path, msgspec.json.encode(sorted(pulled)))
        except OSError as error:
            raise PlugError(f"Cannot save {self._path}: {error.strerror}.") from None
        self.pulled = frozenset(pulled)
