"""The log format of the server and the agent."""

import logging
import re
from collections.abc import Collection
from typing import Literal

from quantum.model import tokens

Level = Literal["debug", "info", "warning", "error"]

_HIDDEN = "***"
_SHORTEST = 8  # A shorter password may be a common word, which the gaps would then give away.
_BY_FORM = re.compile(r"(whsec_)[\w+/=]+|(://[^\s/:@]*:)[^\s/]+(?=@)")


class _Discreet(logging.Formatter):
    """Quantum logs no secret. But a library's error, or a listener's, may quote one."""

    def __init__(self, secrets: Collection[str]) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        for secret in sorted(self._secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST:
                text = text.replace(secret, _HIDDEN)
        return _BY_FORM.sub(rf"\1\2{_HIDDEN}", tokens.masked(text))


def start_logging(level: Level, secrets: Collection[str]) -> None:
    """Log to standard error. Libraries say only what has gone wrong. `secrets` may yet grow."""
    # The format has no use for these, and finding them costs each line more than writing it.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler = logging.StreamHandler()
    handler.setFormatter(_Discreet(secrets))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("quantum", "quantum_agents", "quantum_plugins", "quantum_vif_drivers"):
        logging.getLogger(package).setLevel(level.upper())
