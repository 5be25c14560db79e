"""The core's errors, as each version of v1 tells them."""

from typing import Any, NamedTuple

from quantum.api.v1.formats import Unreadable
from quantum.errors import (
    AlreadyAttached,
    ApiError,
    BadRequest,
    NetworkInUse,
    NetworkNotFound,
    PortInUse,
    PortNotFound,
)


class RequestedStateInvalid(BadRequest): ...


class _Fault(NamedTuple):
    code: int
    key: str
    message: str


_OWN: dict[type[ApiError], _Fault] = {
    NetworkNotFound: _Fault(420, "networkNotFound", "There is no such network."),
    NetworkInUse: _Fault(421, "networkInUse", "The network is in use."),
    PortNotFound: _Fault(430, "portNotFound", "There is no such port."),
    RequestedStateInvalid: _Fault(431, "requestedStateInvalid", "There is no such state."),
    PortInUse: _Fault(432, "portInUse", "The port is in use."),
    AlreadyAttached: _Fault(440, "alreadyAttached", "The interface is not free."),
}


def tell(error: ApiError, version: str) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    if isinstance(error, Unreadable):
        return 400, {"Error": {"code": 400, "message": str(error)}}
    own = _OWN.get(type(error))
    code, key, message = own or _other(error.status)
    words = {"message": message, "detail": str(error)}
    if version == "v1.0":
        return code, {key: {"code": code, **words}}
    kind = error.type if own else "QuantumServiceFault"
    return error.status, {"QuantumError": {"type": kind, **words}}


def _other(status: int) -> _Fault:
    """v1.0's client crashes on a refusal with any status but its own, 400, 401 and 404."""
    if status >= 500:
        return _Fault(status, "serviceUnavailable", "The request cannot be served.")
    if status in (401, 403):
        return _Fault(401, "Unauthorized", "The token does not allow this.")
    return _Fault(400, "Bad Request", "The request is refused.")
