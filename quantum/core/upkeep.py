"""The work that no request asks for. Every server offers to do it, so it needs no leader."""

import logging
import threading
from collections.abc import Callable

from quantum.core import answers, backlog, history, outages, pruning
from quantum.core.context import Context
from quantum.core.service import Service
from quantum.errors import ServiceUnavailable

log = logging.getLogger(__name__)

_TIDY_SECONDS = 60
_BREATH_SECONDS = 0.05  # Between batches, for SQLite's other writers.

Chore = Callable[[Context], bool | None]
"""True if there is more of it to do."""


class Upkeep:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._stop = threading.Event()
        setup = service.setup
        paces: dict[Chore, float] = {
            _beat: outages.beat_seconds(setup.agent_down_seconds),
            backlog.work_off_some: outages.beat_seconds(setup.agent_down_seconds),
            _tidy: min(_TIDY_SECONDS, setup.keep_changes_seconds / 2),
        }
        self._threads = [
            threading.Thread(target=self._repeat, args=each, name="upkeep", daemon=True)
            for each in paces.items()
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join(timeout=1)

    def _repeat(self, chore: Chore, seconds: float) -> None:
        more: bool | None = False
        while not self._stop.wait(_BREATH_SECONDS if more else seconds):
            more = False
            try:
                more = self._service.write(chore)
            except ServiceUnavailable as error:
                log.debug("Upkeep must wait: %s", error.__cause__ or error)
            except Exception:
                log.exception("Upkeep failed, and will be tried again")


def _beat(ctx: Context) -> None:
    outages.beat(ctx.tx, ctx.setup.agent_down_seconds)


def _tidy(ctx: Context) -> bool:
    return pruning.prune_some(ctx) | answers.forget_some(ctx) | history.forget_some(ctx)
