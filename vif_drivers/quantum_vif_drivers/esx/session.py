"""Talks to vSphere: logging in, calls, reads through the property collector, and tasks."""

import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

from quantum.errors import PlugError, PlugUncertain
from quantum_vif_drivers.esx.settings import EsxSettings

try:
    sdk: Any = import_module("pyVmomi")
except ImportError:
    sdk = None  # The driver refuses to be made.
vim: Any = sdk and sdk.vim
vmodl: Any = sdk and sdk.vmodl

# vSphere 6.5's API, which later servers also speak. The SDK's own negotiation has no time-out.
_API_VERSION = "vim.version.version11"
_IDLE_SECONDS = 20  # A connection idle for longer is not reused: the server may have dropped it.

T = TypeVar("T")
Ref = Any  # A managed object. Reading an attribute of one is a request, so only `Session` does.
Paths = Mapping[Any, Sequence[str]]  # The properties wanted of each type of object.
Found = dict[Ref, dict[str, Any]]  # An unset property is absent.


@dataclass
class _Login:
    stub: Any
    content: Any
    views: dict[frozenset[Any], Ref]

    def call(self, target: Ref, method: str, *arguments: Any) -> Any:
        return getattr(type(target)(target._moId, self.stub), method)(*arguments)


class Session:
    """One login, shared by threads, made when first needed and again when it lapses.

    vSphere's faults are raised as they are, and any other failure as `PlugError`.
    """

    def __init__(self, settings: EsxSettings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._login: _Login | None = None

    def call(self, target: Ref, method: str, *arguments: Any) -> Any:
        return self._logged_in(lambda login: login.call(target, method, *arguments))

    def run(self, target: Ref, method: str, *arguments: Any) -> None:
        """Call a method that starts a task, and wait for the task."""
        task = self.call(target, method, *arguments)
        for _ in self.attempts():
            try:
                info = self.read([task], {vim.Task: ["info.state", "info.error"]})[task]
            except PlugError as error:
                raise PlugUncertain(f"{error} {method} had begun, and may yet finish.") from error
            if info["info.state"] == "success":
                return
            if info["info.state"] == "error":
                raise info["info.error"]
        with suppress(vmodl.MethodFault):  # Not every task can be cancelled.
            self.call(task, "CancelTask")
        raise PlugUncertain(
            f"vSphere did not finish {method} ({task._moId}) in {self._settings.timeout:g} s, and "
            "may yet. Repeat or undo the call once the task has ended, or raise [esx] timeout."
        )

    def attempts(self) -> Iterator[None]:
        """Yields at once, and then at growing intervals until the time-out."""
        deadline = time.monotonic() + self._settings.timeout
        pause = 0.02
        yield
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(pause, left))
            pause = min(pause * 2, 0.5)
            yield

    def read(self, roots: Sequence[Ref], paths: Paths, *steps: Any) -> Found:
        """Properties of these objects, and of those that the steps (see `follow`) lead to."""
        return self._reading(lambda login: _collect(login, roots, paths, steps)) if roots else {}

    def read_one(self, target: Ref, *paths: str) -> dict[str, Any] | None:
        """None if the object has gone."""
        try:
            return self.read([target], {type(target): paths}).get(target)
        except vmodl.fault.ManagedObjectNotFound:
            return None

    def read_all(self, paths: Paths) -> Found:
        """Properties of every object of these types."""

        def through_view(login: _Login) -> Found:
            kinds, content = frozenset(paths), login.content
            if kinds not in login.views:
                login.views[kinds] = content.viewManager.CreateContainerView(
                    content.rootFolder, list(kinds), True
                )
            view = login.views[kinds]
            try:
                return _collect(login, [view], paths, [follow(vim.view.ContainerView, "view")])
            except vmodl.fault.ManagedObjectNotFound as fault:
                if fault.obj == view:  # A view ends with its session.
                    raise vim.fault.NotAuthenticated() from fault
                raise

        return self._reading(through_view)

    def find_guest(self, instance_uuid: str) -> Ref | None:
        return self._reading(
            lambda login: login.content.searchIndex.FindByUuid(None, instance_uuid, True, True)
        )

    def close(self) -> None:
        with self._lock:
            login, self._login = self._login, None
        if login:
            with suppress(PlugError, vmodl.MethodFault), self._transport():
                login.content.sessionManager.Logout()  # If this fails, the session will lapse.
            login.stub.DropConnections()

    def _reading(self, request: Callable[[_Login], T]) -> T:
        def twice(login: _Login) -> T:
            try:
                return request(login)
            except (ConnectionError, ssl.SSLEOFError):  # A kept connection that the server closed.
                return request(login)

        return self._logged_in(twice)

    def _logged_in(self, request: Callable[[_Login], T]) -> T:
        with self._transport():
            login = self._current(lapsed=None)
            try:
                return request(login)
            except vim.fault.NotAuthenticated:  # So it was not carried out, and can be sent again.
                return request(self._current(lapsed=login))

    def _current(self, lapsed: _Login | None) -> _Login:
        if not self._lock.acquire(timeout=self._settings.timeout):
            raise TimeoutError
        try:
            if lapsed and self._login is lapsed:
                self._login = None
                lapsed.stub.DropConnections()
            if self._login is None:
                self._login = _log_in(self._settings)
            return self._login
        finally:
            self._lock.release()

    @contextmanager
    def _transport(self) -> Iterator[None]:
        url = self._settings.url
        try:
            yield
        except (PlugError, vmodl.MethodFault):
            raise
        except TimeoutError as error:
            raise PlugError(
                f"{url} did not answer in {self._settings.timeout:g} s. "
                "Check the server, or raise [esx] timeout."
            ) from error
        except ssl.SSLCertVerificationError as error:
            raise PlugError(
                f"The certificate of {url} is not trusted: {error.verify_message}. "
                "Set [esx] ca_certificate, and use a name in url that the certificate has."
            ) from error
        except Exception as error:  # The SDK raises all sorts, even Exception, at a strange reply.
            raise PlugError(
                f"No vSphere answer came from {url}: {str(error) or type(error).__name__}. "
                "Check [esx] url and the server."
            ) from error


def follow(kind: Any, path: str, *then: Any) -> Any:
    """A step from objects of this type to those that one of their properties names."""
    return vmodl.query.PropertyCollector.TraversalSpec(
        type=kind, path=path, skip=False, selectSet=list(then)
    )


def reason(fault: Any) -> str:
    """A fault in vSphere's own words, with the mend where one is known."""
    texts = [fault.msg, *(detail.message for detail in fault.faultMessage or ())]
    words = " ".join(dict.fromkeys(filter(None, texts))).rstrip(".")
    text = f"vSphere answered {fault._wsdlName}{f': {words}' if words else ''}."
    if isinstance(fault, vim.fault.InvalidLogin):
        return f"{text} Check [esx] username and password."
    if isinstance(fault, vim.fault.NoPermission) and fault.privilegeId:
        return f"{text} Give the user the privilege {fault.privilegeId}."
    if isinstance(fault, vim.fault.RestrictedVersion):
        return f"{text} The host needs a licence that allows changes through the API."
    return text


def _log_in(settings: EsxSettings) -> _Login:
    # Each login has its own stub, so that a late reply cannot replace a newer login's cookie.
    stub = sdk.SoapStubAdapter(
        url=settings.url,
        version=_API_VERSION,
        sslContext=_tls(settings),
        httpConnectionTimeout=settings.timeout,
        connectionPoolTimeout=_IDLE_SECONDS,
    )
    try:
        content = vim.ServiceInstance("ServiceInstance", stub).RetrieveContent()
        content.sessionManager.Login(settings.username, str(settings.password))
    except BaseException:
        stub.DropConnections()
        raise
    return _Login(stub, content, {})


def _tls(settings: EsxSettings) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not settings.verify_tls:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif settings.ca_certificate:
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # A host's own certificate will do.
        try:
            context.load_verify_locations(settings.ca_certificate)
        except OSError as error:
            raise PlugError(
                f"[esx] ca_certificate must name a PEM file, and {settings.ca_certificate} "
                f"cannot be read as one: {error.strerror}."
            ) from error
    else:
        context.load_default_certs()
    return context


def _collect(login: _Login, roots: Sequence[Ref], paths: Paths, steps: Sequence[Any]) -> Found:
    query, collector = vmodl.query.PropertyCollector, login.content.propertyCollector
    spec = query.FilterSpec(
        objectSet=[query.ObjectSpec(obj=root, skip=False, selectSet=list(steps)) for root in roots],
        propSet=[query.PropertySpec(type=kind, pathSet=list(paths[kind])) for kind in paths],
    )
    found: Found = {}
    page = collector.RetrievePropertiesEx([spec], query.RetrieveOptions())
    while page:
        for item in page.objects:
            if not item.missingSet:
                found[item.obj] = {each.name: each.val for each in item.propSet}
            elif not isinstance(item.missingSet[0].fault, vmodl.fault.ManagedObjectNotFound):
                raise item.missingSet[0].fault  # Unreadable must not pass for empty.
        page = page.token and collector.ContinueRetrievePropertiesEx(page.token)
    return found
