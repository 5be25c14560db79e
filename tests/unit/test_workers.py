import asyncio
import gc
import weakref
from contextlib import closing, suppress

from quantum.api.workers import Workers
from tests.support.waiting import wait_for


class Reply:
    pass


def test_a_reply_is_freed_at_once_though_its_first_attempt_raised():
    async def serve(workers):
        with suppress(ZeroDivisionError):
            await workers.run(lambda: 1 / 0)
        reply = await workers.run(Reply)
        return weakref.ref(reply)

    gc.disable()
    try:
        with closing(Workers("test", 1)) as workers:
            reply = asyncio.run(serve(workers))
            wait_for(lambda: reply() is None, "the reply to be freed", seconds=10)
    finally:
        gc.enable()
