"""Asks Nova's metadata service, on threads that serve nothing else."""

import http.client
import logging
import socket
import ssl
import threading
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from quantum.core.metadata.guests import Referral
from quantum.hints import one_line
from quantum.model.metadata import GuestAnswer, GuestRequest

log = logging.getLogger(__name__)

SECONDS = 15  # Well inside an agent's patience.
MAX_AT_ONCE = 64
MAX_ANSWER_BYTES = 1024 * 1024
_PASSED_ON = (200, 400, 404, 405, 409, 429, 503)

TOO_SLOW = GuestAnswer.saying(504, "The metadata service is too slow. Try again.")


class Nova:
    def __init__(self) -> None:
        self._room = threading.BoundedSemaphore(MAX_AT_ONCE)
        self._fault = ""

    def ask(self, referral: Referral, request: GuestRequest) -> Future[GuestAnswer]:
        answer: Future[GuestAnswer] = Future()

        def work() -> None:
            try:
                answer.set_result(self._explained(referral, request))
            except Exception as error:
                answer.set_exception(error)
            finally:
                self._room.release()

        if self._room.acquire(blocking=False):
            threading.Thread(target=work, name="nova", daemon=True).start()
        else:
            answer.set_result(GuestAnswer.saying(503, "The metadata service is busy. Try again."))
        return answer

    def _explained(self, referral: Referral, request: GuestRequest) -> GuestAnswer:
        """The operator learns the cause of a failure, once. The guest does not."""
        try:
            answer = _fetch(referral, request)
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            fault = f"{one_line(str(error))[:200]}. Check [metadata] url and ca_certificate"
        else:
            if len(answer.body) > MAX_ANSWER_BYTES:
                fault = f"Its answer is over {MAX_ANSWER_BYTES} bytes"
            elif answer.status in _PASSED_ON:
                self._fault = ""
                return answer
            else:
                hint = ". Check [metadata] shared_secret" * (answer.status == 403)
                fault = f"It answered {answer.status}{hint}"
        if fault != self._fault:
            self._fault = fault
            log.warning("Cannot use the metadata service at %s. %s.", referral.settings.url, fault)
        return GuestAnswer.saying(502, "The metadata service failed. The server's log says why.")


def _fetch(referral: Referral, request: GuestRequest) -> GuestAnswer:
    url = urlsplit(referral.settings.url or "")
    connection = (
        http.client.HTTPSConnection(
            url.netloc, timeout=SECONDS, context=_trusting(referral.settings.ca_certificate)
        )
        if url.scheme == "https"
        else http.client.HTTPConnection(url.netloc, timeout=SECONDS)
    )
    with closing(connection):
        body = request.body if request.method == "POST" else None
        connection.request(request.method, url.path + request.path, body, referral.headers)
        # The socket's own time-out starts again with each byte.
        late = threading.Event()
        timer = threading.Timer(SECONDS, _cut, [connection.sock, late])
        timer.daemon = True
        timer.start()
        try:
            with connection.getresponse() as response:
                content = response.read(MAX_ANSWER_BYTES + 1)
        finally:
            timer.cancel()
        if late.is_set() or (response.length and len(content) <= MAX_ANSWER_BYTES):
            raise http.client.HTTPException("Its answer was cut short")
        kind = response.getheader("Content-Type", "text/plain")
        return GuestAnswer(response.status, content, one_line(kind)[:200])


def _cut(line: socket.socket, late: threading.Event) -> None:
    late.set()
    with suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)


@lru_cache(maxsize=1)
def _trusting(certificate: Path | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=certificate)
