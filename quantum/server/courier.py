"""Sends webhooks' messages.

It speaks the little HTTP that it needs itself. So it connects to the very address that it checked,
knows of no proxy or redirect, reads no body, and holds no thread while a receiver dawdles.
"""

import asyncio
import errno
import os
import re
import socket
import ssl
import threading
import time
from collections import defaultdict
from concurrent.futures import Future
from contextlib import suppress
from ipaddress import ip_address

from quantum.core.webhooks.messages import Message, signature
from quantum.core.webhooks.settings import WebhookSettings
from quantum.core.webhooks.subscriptions import Target, Webhook

_MOST_CONNECTIONS = 400  # With the API's own, within the usual limit of 1,024 open files.
_MOST_LOOKUPS = 64
_MOST_ADDRESSES = 3
_HEAD_BYTES = 16384
_MOST_HEADS = 5
_STATUS = re.compile(rb"HTTP/1\.[01] ([1-5]\d\d)\b")


class _Undelivered(Exception):
    """The project is shown the text, so it holds no address and nothing that the receiver said."""


class HttpCourier:
    """For one event loop."""

    def __init__(self, settings: WebhookSettings, tls: ssl.SSLContext) -> None:
        self._settings = settings
        self._tls = tls
        self._connections = asyncio.Semaphore(_MOST_CONNECTIONS)
        self._lookups = asyncio.Semaphore(_MOST_LOOKUPS)
        self._lookups_of: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(2)
        )

    async def send(self, hook: Webhook, message: Message) -> str:
        seconds = self._settings.timeout_seconds
        try:
            async with self._connections, asyncio.timeout(seconds):
                status = await self._post(hook, message)
        except _Undelivered as error:
            return str(error)
        except TimeoutError:
            return f"The receiver did not answer within {seconds:g} s."
        except ssl.SSLCertVerificationError as error:
            return f"The receiver's certificate is not trusted: {error.verify_message}"
        except ssl.SSLError:
            return "The receiver does not speak TLS 1.2 or later. Check the url's scheme and port."
        except OSError as error:
            return f"Cannot reach the receiver: {os.strerror(error.errno or errno.ECONNRESET)}."
        if 300 <= status < 400:
            return f"The receiver answered {status}. Redirects are not followed: change the url."
        return "" if status < 300 else f"The receiver answered {status}."

    async def _post(self, hook: Webhook, message: Message) -> int:
        target = Target.of(hook.url)
        reader, writer = await self._connect(target, await self._addresses(hook, target))
        try:
            writer.write(_request(target, hook.signing_key, message))
            with suppress(asyncio.IncompleteReadError, asyncio.LimitOverrunError):
                for _ in range(_MOST_HEADS):
                    if not (found := _STATUS.match(await reader.readuntil(b"\r\n\r\n"))):
                        break
                    if int(found[1]) >= 200:
                        return int(found[1])
            raise _Undelivered("The receiver gave no HTTP answer with headers of up to 16 KiB.")
        finally:
            writer.transport.abort()

    async def _addresses(self, hook: Webhook, target: Target) -> list[str]:
        if not self._settings.allows_port(target.port):
            raise _Undelivered("The url's port is not in the operator's [webhooks] allowed_ports.")
        try:
            found = [str(ip_address(target.host))]
        except ValueError:
            found = await self._resolve(hook.project_id, target.host)
        if allowed := [*dict.fromkeys(filter(None, map(self._settings.allowed, found)))]:
            return allowed[:_MOST_ADDRESSES]
        raise _Undelivered(
            "The url's host has no address in the operator's [webhooks] allowed_addresses."
        )

    async def _resolve(self, project_id: str, name: str) -> list[str]:
        """A look-up cannot be cut short, so it counts against its project until it really ends."""
        own = self._lookups_of[project_id]
        await own.acquire()
        try:
            await self._lookups.acquire()
        except asyncio.CancelledError:
            own.release()
            raise

        def release(_: object) -> None:
            own.release()
            self._lookups.release()

        answer: Future[list[str]] = Future()
        answer.set_running_or_notify_cancel()
        waiting = asyncio.wrap_future(answer)
        waiting.add_done_callback(release)
        threading.Thread(target=lambda: answer.set_result(_look_up(name)), daemon=True).start()
        return await asyncio.shield(waiting)

    async def _connect(
        self, target: Target, addresses: list[str]
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        async def to(address: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
            return await asyncio.open_connection(
                address,
                target.port,
                ssl=self._tls if target.tls else None,
                server_hostname=target.host.removesuffix(".") if target.tls else None,
                limit=_HEAD_BYTES,
            )

        for address in addresses[:-1]:
            with suppress(OSError):
                async with asyncio.timeout(self._settings.timeout_seconds / (len(addresses) + 1)):
                    return await to(address)
        return await to(addresses[-1])


def _look_up(name: str) -> list[str]:
    """A name that does not exist looks like one that is not allowed: neither is given away."""
    try:
        return [str(each[4][0]) for each in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def _request(target: Target, key: str, message: Message) -> bytes:
    now = int(time.time())
    lines = (
        f"POST {target.path} HTTP/1.1",
        f"host: {target.authority}",
        "user-agent: quantum",
        "connection: close",
        "content-type: application/json",
        f"content-length: {len(message.body)}",
        f"webhook-id: {message.id}",
        f"webhook-timestamp: {now}",
        f"webhook-signature: {signature(key, message.id, now, message.body)}",
    )
    return "\r\n".join([*lines, "", ""]).encode() + message.body
