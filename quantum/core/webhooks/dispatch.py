"""Delivers to every subscription, each at its own pace, from one event loop.

The log is read once for all. A subscription has a task only while something may be waiting for it.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from msgspec.structs import replace

from quantum.core.context import Context
from quantum.core.delivery import Reader
from quantum.core.service import Service
from quantum.core.webhooks import messages, progress
from quantum.core.webhooks.messages import Message
from quantum.core.webhooks.progress import LONGEST_PAUSE_SECONDS, News
from quantum.core.webhooks.subscriptions import HEALTHY, TOPIC, Webhook, end_of
from quantum.db.exclusive import Check
from quantum.db.feed import ANY
from quantum.errors import ServiceUnavailable

log = logging.getLogger(__name__)

T = TypeVar("T")

# Idle subscriptions' positions are stored once in this many changes, which is as much as a restart
# makes each read again.
_CHANGES_BETWEEN_SAVES = 1000


class Courier(Protocol):
    async def send(self, hook: Webhook, message: Message) -> str:
        """Why it was not delivered, or nothing if it was. It takes a bounded time."""


class Dispatcher(Reader):
    def __init__(self, service: Service, courier: Callable[[], Courier]) -> None:
        super().__init__(service, "webhook dispatcher", lock="webhooks:delivery")
        self._courier = courier
        self._ring: Callable[[], object] = lambda: None

    def _interrupt(self) -> None:
        self._ring()

    def _serve(self, held: Check) -> None:
        # One thread has the database, so that subscriptions take turns at it.
        with ThreadPoolExecutor(1, "webhooks") as clerk:
            try:
                asyncio.run(self._dispatch(_Term(self._service, held, clerk, self._courier())))
            except ExceptionGroup as group:
                raise group.exceptions[0] from group.exceptions[0].__cause__

    async def _dispatch(self, term: "_Term") -> None:
        loop, bell = asyncio.get_running_loop(), asyncio.Event()

        def ring() -> None:
            with suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(bell.set)

        self._ring = ring
        async with term.tasks:
            while not self._over.is_set():
                bell.clear()
                await term.catch_up()
                topics = frozenset({ANY if term.lines else TOPIC})
                with self._service.feed.waiting(topics, term.seq, ring):
                    if not self._over.is_set():
                        await bell.wait()
            term.drop(*term.lines)


@dataclass
class _Line:
    """A subscription. One with no task has been sent all that the dispatcher has seen."""

    id: str
    project_id: str
    position: int
    due: int
    task: "asyncio.Task[None] | None" = None


class _Term:
    """One server's time with the lock."""

    def __init__(
        self, service: Service, held: Check, clerk: ThreadPoolExecutor, courier: Courier
    ) -> None:
        self.tasks = asyncio.TaskGroup()
        self.lines: dict[str, _Line] = {}
        self.seq = 0
        self._saved = 0
        self._by_project: dict[str, dict[str, _Line]] = {}
        self._service = service
        self._held = held
        self._clerk = clerk
        self._courier = courier

    async def catch_up(self) -> None:
        since = partial(progress.since, seq=self.seq)
        self._hear(await self._read(since if self.lines else progress.everything))
        if self.seq - self._saved >= _CHANGES_BETWEEN_SAVES:
            self._saved = self.seq
            if idle := [line.id for line in self.lines.values() if not line.task]:
                await self._write(partial(progress.pass_over, ids=idle, position=end_of(self.seq)))

    def drop(self, *ids: str) -> None:
        for id in ids:
            if line := self.lines.pop(id, None):
                del self._by_project[line.project_id][id]
                if line.task:
                    line.task.cancel()

    def _hear(self, news: News) -> None:
        self.seq = news.seq
        self.drop(*news.edited)
        for hook in news.hooks:
            line = self.lines[hook.id] = _Line(hook.id, hook.project_id, hook.position, 0)
            self._by_project.setdefault(hook.project_id, {})[hook.id] = line
            self._rouse(line, news.seq)
        for project_id, (first, last) in news.projects.items():
            for line in self._by_project.get(project_id, {}).values():
                if not line.task:
                    line.position = max(line.position, end_of(first - 1))
                self._rouse(line, last)

    def _rouse(self, line: _Line, seq: int) -> None:
        line.due = max(line.due, end_of(seq))
        line.task = line.task or self.tasks.create_task(self._work_off(line))

    async def _work_off(self, line: _Line) -> None:
        while line.position < line.due:
            hook = await self._read(partial(progress.active, id=line.id))
            if hook is None:
                self.drop(line.id)
                return
            if hook.retry_at:  # It may have been set by another server's clock.
                await asyncio.sleep(min(hook.retry_at - time.time(), LONGEST_PAUSE_SECONDS))
            await self._send_batch(line, hook)
        line.task = None

    async def _send_batch(self, line: _Line, hook: Webhook) -> None:
        start = max(line.position, hook.position)
        try:
            batch, end = await self._read(partial(messages.after, hook=hook, position=start))
        except ServiceUnavailable:
            raise
        except Exception:  # One event that cannot be read must not stop other subscriptions.
            log.exception("Cannot read the events of webhook %s", hook.id)
            reason = "The server cannot read the next event. Its log says why."
            await self._write(partial(progress.failed, hook=hook, reason=reason))
            return
        for message in batch:
            await self._run(self._held)
            if reason := await self._courier.send(hook, message):
                await self._write(partial(progress.failed, hook=hook, reason=reason))
                line.position = message.position - 1
                line.due = max(line.due, message.position)
                return
            await self._write(partial(progress.delivered, id=hook.id, position=message.position))
            hook = replace(hook, position=message.position, **HEALTHY)
        line.position = end

    async def _read(self, work: Callable[[Context], T]) -> T:
        return await self._run(partial(self._service.read, work))

    async def _write(self, work: Callable[[Context], None]) -> None:
        await self._run(partial(self._service.write, work))

    async def _run(self, call: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._clerk, call)
