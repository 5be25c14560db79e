"""For how long a host may have been out of step with the server."""

import threading
import time
from collections import deque


class Lag:
    """An agent whose watch fails, or whose switch hangs, still sends heartbeats. This tells."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._heard: deque[float] = deque()
        self._taken: float | None = None
        self._deaf: float | None = None

    @property
    def seconds(self) -> float:
        with self._mutex:
            starts = (self._deaf, self._taken, self._heard[0] if self._heard else None)
        now = time.monotonic()
        return max((now - start for start in starts if start is not None), default=0)

    def watched(self, *, well: bool) -> None:
        with self._mutex:
            self._deaf = None if well else self._deaf or time.monotonic()

    def heard(self) -> None:
        """An update is on its way to the main loop."""
        with self._mutex:
            self._heard.append(time.monotonic())

    def taken(self) -> None:
        """The main loop has the oldest of those."""
        with self._mutex:
            heard = self._heard.popleft()
            self._taken = self._taken or heard

    def applied(self) -> None:
        """It has acted on all that it has."""
        with self._mutex:
            self._taken = None
