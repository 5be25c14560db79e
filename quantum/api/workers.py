"""Threads that work for an event loop.

`run_in_executor` keeps two futures in step, which costs a fifth of a short request.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


class Workers:
    """Use it from the loop's thread. Each thread starts when it is first needed."""

    def __init__(self, name: str, size: int) -> None:
        self.size = size
        self._name = name
        self._jobs: SimpleQueue[tuple[asyncio.Future[Any], Callable[[], Any]] | None] = (
            SimpleQueue()
        )
        self._threads = self._unfinished = 0
        self._closed = False

    async def run(self, work: Callable[[], T]) -> T:
        if self._threads <= self._unfinished and self._threads < self.size:
            Thread(target=self._serve, name=f"{self._name}_{self._threads}").start()
            self._threads += 1
        self._unfinished += 1
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((future, work))
        try:
            return await future
        finally:
            del future  # An error's traceback holds this frame, and its caller's with the reply.

    def close(self) -> None:
        """Work that has begun is finished, and the rest is dropped."""
        self._closed = True
        for _ in range(self._threads):
            self._jobs.put(None)

    def _serve(self) -> None:
        while (job := self._jobs.get()) and not self._closed:
            self._do(*job)
            del job  # Or an idle thread would keep a whole request and its reply.

    def _do(self, future: asyncio.Future[T], work: Callable[[], T]) -> None:
        result, error = None, None
        try:
            result = None if future.cancelled() else work()
        except BaseException as raised:
            error = raised
        with suppress(RuntimeError):  # The loop has closed.
            future.get_loop().call_soon_threadsafe(self._finish, future, result, error)
        del future, error  # Likewise: in a cycle, all that would wait for a full collection.

    def _finish(
        self, future: asyncio.Future[Any], result: Any, error: BaseException | None
    ) -> None:
        self._unfinished -= 1
        if future.cancelled():
            return
        if error:
            future.set_exception(error)
        else:
            future.set_result(result)
