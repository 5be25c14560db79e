"""The fields by which users shape DHCP and DNS."""

from quantum.core.fields import Field, Values
from quantum.model import Port

NETWORK_FIELDS: tuple[Field, ...] = ()
PORT_FIELDS: tuple[Field, ...] = ()


def merged(record: Port | None, values: Values) -> Values:
    """A request's values for a port, as they are to be stored."""
    return values
