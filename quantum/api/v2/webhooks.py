"""Webhooks, beyond the usual verbs."""

from collections.abc import Iterator

from quantum.api.exchange import Endpoint, Exchange, Reply
from quantum.api.v2 import described
from quantum.api.v2.resources import member_path
from quantum.core.context import Context
from quantum.core.webhooks.subscriptions import WEBHOOKS, resume
from quantum.plugin import Extension

EXTENSIONS = (Extension("webhooks", "Webhooks", "Sends a project the events of its resources."),)


def endpoints() -> Iterator[Endpoint]:
    about = described.action("Resume a webhook that has failed", WEBHOOKS)
    yield Endpoint("PUT", f"{member_path(WEBHOOKS)}/resume", _resume, about)


def _resume(exchange: Exchange) -> Reply:
    def work(ctx: Context) -> object:
        return WEBHOOKS.view(ctx.caller, [resume(ctx, exchange.path["id"])])[0]

    return Reply(200, {"webhook": exchange.write(work)})
