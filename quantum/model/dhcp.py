"""What may be said to a DHCP server and a name server."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Address, IPv4Network, IPv6Address, ip_address
from typing import NamedTuple, Self
from urllib.parse import quote

from quantum.hints import nearest, shown
from quantum.model.resources import DhcpOption

ADDRESS_NAME = "host-"
"""Each address has a name: this, then the address with hyphens between its parts."""
ROUTER, ROUTES = 3, 121
_BOOT_FILE, _BOOT_SERVER, _BOOT_URL = (4, 67), (4, 255), (6, 59)

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_DOMAIN = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")
_LONGEST_NAME = 63
_LONGEST_DOMAIN = 253 - _LONGEST_NAME - 1  # A port's name must still fit in front.
_LONGEST_VALUE = 255
_BYTES = re.compile(r"[0-9A-Fa-f]{2}(?::[0-9A-Fa-f]{2})+")
_NUMBER = re.compile(r"-?[0-9]{1,10}")
# dnsmasq would send an address of its own in the place of each.
_PLACEHOLDERS = frozenset(map(ip_address, ("0.0.0.0", "::", "fd00::", "fe80::")))


class Domain(str):
    """In lower case, with no final dot."""

    @classmethod
    def parse(cls, text: str) -> Self:
        domain = text.lower().removesuffix(".")
        if not (text.isascii() and len(domain) <= _LONGEST_DOMAIN and _DOMAIN.fullmatch(domain)):
            raise ValueError(
                f"{shown(text)} is not a domain. Write it like example.internal, in at most "
                f"{_LONGEST_DOMAIN} letters, digits, hyphens and dots"
            )
        return cls(domain)


def host_name(text: str) -> str:
    """A port's name within its network's domain, in lower case."""
    if not (text.isascii() and len(text) <= _LONGEST_NAME and _DOMAIN.fullmatch(text.lower())):
        raise ValueError(
            f"{shown(text)} is not a host's name. Write it like web-1, without the network's "
            f"domain, in at most {_LONGEST_NAME} letters, digits, hyphens and dots"
        )
    return text.lower()


Value = str | int | bytes | tuple[IPv4Address | IPv6Address | Domain, ...]


class Option(NamedTuple):
    """An option as it is understood. Only text is left as the user wrote it."""

    ip_version: int
    code: int
    value: Value


def understood(option: DhcpOption) -> Option:
    """Raises a `ValueError` that gives the reason and the mend."""
    code, text = option_code(option.opt_name, option.ip_version), option.opt_value
    if len(text) > _LONGEST_VALUE or not (text.isascii() and text.isprintable()):
        raise ValueError(
            f"the value of {option.opt_name} must be one line of at most {_LONGEST_VALUE} "
            "printable ASCII characters"
        )
    if not text.strip():
        if option.ip_version == 4 and code in (ROUTER, ROUTES):
            return Option(4, code, ())
        raise ValueError(f"{option.opt_name} has no value. Give one, or null to remove it")
    parse = _KNOWN[option.ip_version].get(code, ("", _anything))[1]
    try:
        return Option(option.ip_version, code, parse(text))
    except ValueError as error:
        raise ValueError(f"{option.opt_name}: {error}") from None


def values_of(options: Iterable[DhcpOption]) -> dict[tuple[int, int], Value]:
    """A port's options, by IP version and code. DHCPv6 names a boot server only within a URL."""
    values = {(version, code): value for version, code, value in map(understood, options)}
    server = values.get(_BOOT_SERVER)
    if isinstance(server, tuple) and isinstance(server[0], IPv6Address):
        if _BOOT_FILE not in values or _BOOT_URL in values:
            raise ValueError(
                "an IPv6 server-ip-address is sent with bootfile-name, as the bootfile-url. "
                "Give either both of those, or the URL alone"
            )
        del values[_BOOT_SERVER]
        values[_BOOT_URL] = url = f"tftp://[{server[0]}]/{quote(str(values[_BOOT_FILE]))}"
        if len(url) > _LONGEST_VALUE:
            raise ValueError("bootfile-name is too long for a bootfile-url. Shorten it")
    return values


def option_code(name: str, ip_version: int) -> int:
    codes = _CODES.get(ip_version, {})
    if name in codes:
        return codes[name]
    other = 6 if ip_version == 4 else 4
    if name in _CODES[other] and not name.isdecimal():
        mend = f"It is an IPv{other} option: set ip_version to {other}."
    elif name.startswith("tag:"):
        mend = "Options cannot depend on dnsmasq's tags. Give the option's name alone."
    else:
        mend = nearest(name, [known for known in codes if not known.isdecimal()])
    raise ValueError(f"{shown(name)} is not an IPv{ip_version} option that a port may set. {mend}")


def packed_routes(routes: Iterable[tuple[IPv4Network, IPv4Address]]) -> bytes:
    """As RFC 3442 has them."""
    return b"".join(
        bytes([to.prefixlen]) + to.network_address.packed[: (to.prefixlen + 7) // 8] + via.packed
        for to, via in routes
    )


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _addresses(version: int, most: int, text: str) -> Value:
    with suppress(ValueError):
        found = tuple(ip_address(item.strip("[]")) for item in _items(text))
        sound = all(each.version == version and each not in _PLACEHOLDERS for each in found)
        if sound and len(found) <= most and "%" not in text:
            return found
    wanted = f"up to {most} IPv{version} addresses, with commas between" if most > 1 else ""
    raise ValueError(f"{shown(text)} will not do. Give {wanted or f'one IPv{version} address'}")


def _number(low: int, high: int, text: str) -> int:
    if not (_NUMBER.fullmatch(text) and low <= int(text) <= high):
        raise ValueError(f"{shown(text)} will not do. Give a number from {low} to {high}")
    return int(text)


def _domains(text: str) -> Value:
    domains = tuple(map(Domain.parse, _items(text)))
    if sum(len(domain) + 2 for domain in domains) > _LONGEST_VALUE:
        raise ValueError("the domains do not fit in one option. Give fewer")
    return domains


def _routes(text: str) -> bytes:
    items = _items(text)
    try:
        return packed_routes(
            zip(map(IPv4Network, items[::2]), map(IPv4Address, items[1::2]), strict=True)
        )
    except ValueError:
        raise ValueError(
            f"{shown(text)} will not do. Give pairs of a network and a next hop, "
            "like 10.1.0.0/16,10.0.0.9"
        ) from None


def _anything(text: str) -> Value:
    """The value of an option whose type only its vendor or its site knows."""
    if _BYTES.fullmatch(text):
        return bytes.fromhex(text.replace(":", ""))
    if _NUMBER.fullmatch(text) and 0 <= int(text) < 2**31:
        return int(text)
    with suppress(ValueError):
        return b"".join(IPv4Address(item).packed for item in _items(text))
    return text


_V4, _ONE_V4, _V6 = partial(_addresses, 4, 16), partial(_addresses, 4, 1), partial(_addresses, 6, 8)
# The names are dnsmasq's, as in Neutron. None of these can change a guest's address or its lease.
_KNOWN: dict[int, dict[int, tuple[str, Callable[[str], Value]]]] = {
    4: {
        2: ("time-offset", partial(_number, -86400, 86400)),
        ROUTER: ("router", _V4),
        6: ("dns-server", _V4),
        7: ("log-server", _V4),
        9: ("lpr-server", _V4),
        12: ("hostname", host_name),
        13: ("boot-file-size", partial(_number, 0, 65535)),
        15: ("domain-name", lambda text: str(Domain.parse(text))),
        16: ("swap-server", _ONE_V4),
        17: ("root-path", str),
        18: ("extension-path", str),
        19: ("ip-forward-enable", partial(_number, 0, 1)),
        23: ("default-ttl", partial(_number, 1, 255)),
        26: ("mtu", partial(_number, 68, 65535)),
        40: ("nis-domain", str),
        41: ("nis-server", _V4),
        42: ("ntp-server", _V4),
        44: ("netbios-ns", _V4),
        45: ("netbios-dd", _V4),
        46: ("netbios-nodetype", partial(_number, 1, 8)),
        47: ("netbios-scope", str),
        66: ("tftp-server", str),
        67: ("bootfile-name", str),
        69: ("smtp-server", _V4),
        70: ("pop3-server", _V4),
        100: ("posix-timezone", str),
        101: ("tzdb-timezone", str),
        119: ("domain-search", _domains),
        ROUTES: ("classless-static-route", _routes),
        150: ("tftp-server-address", _V4),
        249: ("ms-classless-static-route", _routes),
        255: ("server-ip-address", lambda text: _addresses(6 if ":" in text else 4, 1, text)),
    },
    6: {
        21: ("sip-server-domain", _domains),
        22: ("sip-server", _V6),
        23: ("dns-server", _V6),
        24: ("domain-search", _domains),
        27: ("nis-server", _V6),
        31: ("sntp-server", _V6),
        41: ("posix-timezone", str),
        42: ("tzdb-timezone", str),
        56: ("ntp-server", _V6),
        59: ("bootfile-url", str),
    },
}
_CODES = {
    version: {word: code for code, (name, _) in known.items() for word in (name, str(code))}
    for version, known in _KNOWN.items()
}
_CODES[4].update((str(code), code) for code in (43, *range(128, 255)))
