"""What an agent says of its start, to whoever ran it and to systemd."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress


class Greeting:
    """Each thing is said once, and nothing after "ready"."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._warned = False
        self.over = False

    def ready(self, hosts: str) -> None:
        if not self.over:
            self.over = True
            self._tell(f"Quantum's agent is ready on {hosts}")

    def refused(self, whose: str, meanwhile: str) -> None:
        if not (self.over or self._warned):
            self._warned = True
            self._tell(
                f"The server refuses the token of {whose}. Check [agent] token. "
                f"Meanwhile the agent {meanwhile}."
            )

    def _tell(self, words: str) -> None:
        """Even after a refusal, systemd must start the guests that wait for the agent at boot."""
        self._say(words)
        if address := os.getenv("NOTIFY_SOCKET"):
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line, suppress(OSError):
                line.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
