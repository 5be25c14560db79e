"""The log of damage that the agent has put right, and a short memory of it."""

import logging
import time
from collections import deque

log = logging.getLogger(__name__)

_RECENT_SECONDS = 10


class Memory(logging.Handler):
    """Add it to `log`."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: deque[tuple[float, str]] = deque(maxlen=3)

    def emit(self, record: logging.LogRecord) -> None:
        self._kept.append((time.monotonic(), record.getMessage()[:200]))

    @property
    def recent(self) -> tuple[str, ...]:
        return tuple(text for at, text in list(self._kept) if is_recent(at))


def is_recent(moment: float) -> bool:
    return time.monotonic() - moment < _RECENT_SECONDS
