"""Calls to a pool's master. The SDK renews a lapsed session; deadlines and redirects are ours."""

import http.client
import logging
import ssl
import threading
import time
import xmlrpc.client
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit
from xml.parsers.expat import ExpatError

from quantum.errors import LoadError, PlugError
from quantum_vif_drivers.xenapi.settings import XenApiSettings

log = logging.getLogger(__name__)

_REDIRECTS = 3  # One is usual. Members may disagree while the pool elects a master.
_MENDS = {
    "SESSION_AUTHENTICATION_FAILED": "Check username and password under [xenapi].",
    "RBAC_PERMISSION_DENIED": "Give the user the pool-operator role.",
    "HOST_IS_SLAVE": "The pool's members do not agree on a master. Mend the pool.",
    "HOST_OFFLINE": "Start that host, or remove it from the pool.",
    "VM_MISSING_PV_DRIVERS": "Install the guest tools, or shut the guest down and try again.",
    "OTHER_OPERATION_IN_PROGRESS": "Try again when that operation has ended.",
    "VLAN_IN_USE": "The host's kernel uses that VLAN. Leave it out of Quantum's ranges.",
}


class Refused(PlugError):
    """xapi answered with an error."""

    def __init__(self, method: str, code: str, reasons: str) -> None:
        mend = _MENDS.get(code, "")
        super().__init__(f"xapi refused {method} with {code} {reasons}. {mend}".strip())
        self.code = code


class _Transport(xmlrpc.client.Transport):
    """Sends each request once, to `host`, and waits for the answer until `deadline`."""

    def __init__(self, settings: XenApiSettings, context: ssl.SSLContext | None) -> None:
        super().__init__()
        url = urlsplit(settings.url)
        self.first_host = self.host = url.hostname or ""
        self.port = url.port or (443 if context else 80)
        self.deadline = 0.0
        self._context = context
        self._open: http.client.HTTPConnection | None = None

    def request(self, host: Any, handler: str, request_body: Any, verbose: bool = False) -> Any:
        # The inherited method would repeat a call whose answer was lost, and so create twice.
        return self.single_request(host, handler, request_body, verbose)

    def make_connection(self, host: Any) -> http.client.HTTPConnection:
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError
        if not self._open:
            self._open = (
                http.client.HTTPSConnection(self.host, self.port, context=self._context)
                if self._context
                else http.client.HTTPConnection(self.host, self.port)
            )
        self._open.timeout = seconds
        if self._open.sock:
            self._open.sock.settimeout(seconds)
        return self._open

    def close(self) -> None:
        if self._open:
            self._open.close()
        self._open = None


class Session:
    """One login, made on first use, for one thread at a time."""

    def __init__(self, sdk: Any, settings: XenApiSettings) -> None:
        self._failure = sdk.Failure
        self._settings = settings
        self._transport = _Transport(settings, _tls(settings))
        self._proxy = sdk.Session(settings.url, transport=self._transport)

    @property
    def seconds_left(self) -> float:
        return self._transport.deadline - time.monotonic()

    @contextmanager
    def timed(self) -> Iterator[None]:
        """One `timeout` for all the calls inside, which share a connection."""
        self._transport.deadline = time.monotonic() + self._settings.timeout
        try:
            yield
        finally:
            self._transport.close()

    @contextmanager
    def tidying(self) -> Iterator[None]:
        """For undoing. It may overrun the deadline by one `timeout`, and hides no earlier error."""
        deadline = self._transport.deadline
        self._transport.deadline += self._settings.timeout
        try:
            yield
        except PlugError as error:
            log.warning("Could not tidy up in the Xen pool: %s", error)
        finally:
            self._transport.deadline = deadline

    def call(self, method: str, *arguments: Any) -> Any:
        redirects = 0
        while True:
            try:
                return self._send(method, arguments)
            except self._failure as failure:
                code, *reasons = map(str, failure.details)
            if code != "HOST_IS_SLAVE" or not reasons or redirects == _REDIRECTS:
                raise Refused(method if self._proxy.handle else "the login", code, repr(reasons))
            redirects += 1
            self._transport.close()
            self._transport.host = reasons[0]

    def log_out(self) -> None:
        if self._proxy.handle:
            try:
                with self.timed():
                    self.call("session.logout")
            except PlugError as error:
                log.warning("Could not log out of the Xen pool: %s", error)

    def _send(self, method: str, arguments: tuple[Any, ...]) -> Any:
        settings, transport = self._settings, self._transport
        try:
            if not self._proxy.handle:
                password = str(settings.password)
                self._proxy.login_with_password(settings.username, password, "1.0", "quantum")
            return self._proxy.xenapi_request(method, arguments)
        except TimeoutError:
            problem = (
                f"did not answer {method} within the timeout of {settings.timeout:g} s. "
                "Check the pool, or raise timeout under [xenapi]"
            )
        except ssl.SSLCertVerificationError as error:
            problem = (
                f"has a TLS certificate that is not trusted ({error.verify_message}). Set "
                "ca_certificate under [xenapi], and use an address that the certificate names"
            )
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            problem = f"gave no answer to {method} ({error!r}). Check url under [xenapi]"
        except (xmlrpc.client.Error, ExpatError, TypeError) as error:
            # The SDK raises TypeError for XML-RPC that is not xapi's. A fault may quote the login.
            said = repr(error).replace(settings.password or "***", "***")
            problem = f"did not answer {method} as xapi would ({said}). Check url under [xenapi]"
        asked = transport.host
        transport.close()
        transport.host = transport.first_host  # The master may have changed.
        raise PlugError(f"{asked}, port {transport.port}, {problem}.")


class Sessions:
    """Lends sessions to threads and keeps them between calls, as a login is slow."""

    def __init__(self, settings: XenApiSettings) -> None:
        try:
            import XenAPI
        except ImportError:
            raise LoadError(
                "The xenapi driver needs the XenAPI SDK: pip install 'quantum-net[xenapi]'"
            ) from None
        self._sdk = XenAPI
        self._settings = settings
        self._guard = threading.Lock()
        self._idle: list[Session] = []

    @contextmanager
    def borrow(self) -> Iterator[Session]:
        with self._guard:
            home = self._idle
            session = home.pop() if home else Session(self._sdk, self._settings)
        try:
            with session.timed():
                yield session
        finally:
            with self._guard:
                if still_open := home is self._idle:
                    home.append(session)
            if not still_open:
                session.log_out()

    def close(self) -> None:
        """Log out. A session that is on loan does so when it comes back."""
        with self._guard:
            idle, self._idle = self._idle, []
        for session in idle:
            session.log_out()


def _tls(settings: XenApiSettings) -> ssl.SSLContext | None:
    if urlsplit(settings.url).scheme == "http":
        return None
    try:
        context = ssl.create_default_context(cafile=settings.ca_certificate)
    except OSError as error:
        raise PlugError(
            f"ca_certificate {settings.ca_certificate} is not a readable PEM file: {error}."
        ) from None
    if not settings.verify_tls:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
