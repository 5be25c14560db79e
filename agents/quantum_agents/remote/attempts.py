"""Calls to a hypervisor that are repeated, ever more slowly, until they work."""

import logging
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from quantum.errors import QuantumError

log = logging.getLogger(__name__)

# Each try may be a failed login, and each may cost the hypervisor a read of its whole inventory.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.5, 30.0

Task = tuple[str, ...]


class _Failure(NamedTuple):
    reason: str
    pause: float
    due: float


class Attempts:
    """The failing tasks of one host."""

    def __init__(self) -> None:
        self._failures: dict[Task, _Failure] = {}

    def run(self, task: Task, call: Callable[[], object]) -> bool:
        """True if it worked. It is not even tried too soon after a failure."""
        if self.due(task) > time.monotonic():
            return False
        last = self._failures.get(task)
        try:
            call()
        except QuantumError as error:
            reason = str(error).encode(errors="replace").decode() or type(error).__name__
        except Exception as error:
            # Its text was not written for the API, and might quote a password.
            reason = f"The VIF driver failed with {type(error).__name__}. See the agent's log."
            if not last or last.reason != reason:
                log.exception("The VIF driver has a fault.")
        else:
            self._failures.pop(task, None)
            return True
        pause = min(last.pause * 2, _LAST_RETRY_SECONDS) if last else _FIRST_RETRY_SECONDS
        self._failures[task] = _Failure(reason, pause, time.monotonic() + pause)
        return False

    def due(self, task: Task) -> float:
        return self._failures[task].due if task in self._failures else 0

    def reason(self, task: Task) -> str:
        return self._failures[task].reason if task in self._failures else ""

    def reasons(self) -> list[str]:
        return [failure.reason for failure in self._failures.values()]

    def hurry(self, task: Task) -> None:
        if task in self._failures:
            self._failures[task] = self._failures[task]._replace(due=0)

    def keep_only(self, tasks: Collection[Task]) -> None:
        self._failures = {task: each for task, each in self._failures.items() if task in tasks}
