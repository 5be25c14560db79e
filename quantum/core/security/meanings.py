"""Reads a rule as a user wrote it. Nothing here does I/O."""

from contextlib import suppress
from ipaddress import ip_interface, ip_network
from typing import Any

from quantum.core.kinds import Integer, Kind, Schema
from quantum.errors import (
    ApiError,
    SecurityGroupEthertypeConflictWithProtocol,
    SecurityGroupInvalidIcmpValue,
    SecurityGroupInvalidPortRange,
    SecurityGroupInvalidPortValue,
    SecurityGroupInvalidProtocolForPort,
    SecurityGroupMissingIcmpType,
    SecurityGroupMultipleRemoteEntites,
    SecurityGroupProtocolRequiredWithPorts,
    SecurityGroupRuleInvalidEtherType,
    SecurityGroupRuleInvalidProtocol,
    SecurityGroupRuleParameterConflict,
)
from quantum.hints import nearest, shown
from quantum.model.filters import (
    AH,
    EXTENSION_HEADERS,
    ICMP,
    ICMPV6,
    SCTP,
    TCP,
    UDP,
    WITH_PORTS,
    Rule,
)
from quantum.model.security import SecurityGroupRule

PROTOCOLS = {
    "ah": AH,
    "dccp": 33,
    "egp": 8,
    "esp": 50,
    "gre": 47,
    "icmp": ICMP,
    "icmpv6": ICMPV6,
    "igmp": 2,
    "ip": 0,
    "ipip": 4,
    "ipv6-encap": 41,
    "ipv6-frag": 44,
    "ipv6-icmp": ICMPV6,
    "ipv6-nonxt": 59,
    "ipv6-opts": 60,
    "ipv6-route": 43,
    "ospf": 89,
    "pgm": 113,
    "rsvp": 46,
    "sctp": SCTP,
    "tcp": TCP,
    "udp": UDP,
    "udplite": 136,
    "vrrp": 112,
}
_IPV6_ONLY = (43, 44, ICMPV6, 59, 60)
_EVERY_PORT = (1, 65535)


class Protocol(Kind):
    def schema(self, reply: bool) -> Schema:
        if reply:
            return {"type": ["string", "null"]}
        number = {"type": "string", "pattern": "^[0-9]{1,3}$"}
        names = {"type": ["string", "null"], "enum": [*PROTOCOLS, "any", None]}
        return {"anyOf": [names, number, Integer(0, 255).schema(reply)]}

    def parse(self, value: Any) -> str | None:
        name = value.lower() if isinstance(value, str) else ""
        if value in (None, "") or name == "any":
            return None
        if name in PROTOCOLS:
            return name
        with suppress(ValueError):
            return str(Integer(0, 255).parse(value))
        raise ValueError(
            f"{shown(value)} not supported. Give a number from 0 to 255, or a name. "
            f"{nearest(name, PROTOCOLS)}"
        )

    def refusal(self, field: str, reason: str) -> ApiError:
        stop = "" if reason.endswith("?") else "."
        return SecurityGroupRuleInvalidProtocol(f"Security group rule protocol {reason}{stop}")


class Ethertype(Kind):
    def schema(self, reply: bool) -> Schema:
        return {"type": "string", "enum": ["IPv4", "IPv6"]}

    def parse(self, value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in ("ipv4", "ipv6"):
            raise ValueError(shown(value))
        return f"IPv{value[-1]}"

    def refusal(self, field: str, reason: str) -> ApiError:
        return SecurityGroupRuleInvalidEtherType(
            f"Security group rule for ethertype {reason} not supported. Use IPv4 or IPv6."
        )


class PortNumber(Integer):
    def parse(self, value: Any) -> int:
        try:
            return super().parse(value)
        except ValueError:
            raise ValueError(shown(value)) from None

    def refusal(self, field: str, reason: str) -> ApiError:
        return SecurityGroupInvalidPortValue(
            f"Invalid value for port {reason}. Give {field} a number from 0 to 65535, "
            "or leave it out to mean any."
        )


class Prefix(Kind):
    """An address or a CIDR. Host bits are kept, as clients expect to read what they wrote."""

    converts = True

    def schema(self, reply: bool) -> Schema:
        return {"type": "string", "format": "ip-prefix", "examples": ["10.0.0.0/24", "10.0.0.5"]}

    def parse(self, value: Any) -> str:
        with suppress(ValueError):
            if isinstance(value, str) and len(value) < 64 and "%" not in value:
                return str(ip_interface(value))
        raise ValueError(f"{shown(value)} is not in a CIDR format. Write it like 10.0.0.0/24")


def normalised(rule: SecurityGroupRule) -> Rule:
    """Raises the API's error for a rule that makes no sense."""
    version = int(rule.ethertype[-1])
    protocol = _protocol(rule, version)
    low, high = rule.port_range_min, rule.port_range_max
    ports = icmp_type = icmp_code = None
    if (low, high) == (None, None):
        pass
    elif protocol is None:
        raise SecurityGroupProtocolRequiredWithPorts(
            "Must also specify protocol if port range is given. Add one, such as tcp."
        )
    elif protocol in WITH_PORTS:
        ports = _ports(low, high)
    elif protocol in (ICMP, ICMPV6):
        _check_icmp(low, high)
        icmp_type, icmp_code = low, high
    else:
        raise SecurityGroupInvalidProtocolForPort(
            f"Ports cannot be specified for protocol {rule.protocol}. Leave them out, or use tcp, "
            "udp or sctp."
        )
    return Rule(
        id=rule.id,
        direction="ingress" if rule.direction == "ingress" else "egress",
        ip_version=version,
        protocol=protocol,
        ports=ports,
        icmp_type=icmp_type,
        icmp_code=icmp_code,
        remote_prefix=_prefix(rule, version),
        remote_group=rule.remote_group_id,
    )


def _protocol(rule: SecurityGroupRule, version: int) -> int | None:
    number = PROTOCOLS[rule.protocol] if rule.protocol in PROTOCOLS else int(rule.protocol or 0)
    if version == 4 and number in _IPV6_ONLY:
        raise SecurityGroupEthertypeConflictWithProtocol(
            f"Invalid ethertype IPv4 for protocol {rule.protocol}. Set ethertype to IPv6."
        )
    if version == 4 and rule.protocol == "ipv6-encap":
        raise SecurityGroupEthertypeConflictWithProtocol(
            "Invalid ethertype IPv4 for protocol ipv6-encap. Set ethertype to IPv6 or, for IPv6 "
            "tunnelled in IPv4, give the protocol as 41."
        )
    if version == 6 and number in EXTENSION_HEADERS:
        raise SecurityGroupRuleInvalidProtocol(
            f"Security group rule protocol {rule.protocol} not supported, as filters look past "
            "IPv6's extension headers. Name the protocol that follows them."
        )
    return ICMPV6 if (version, number) == (6, ICMP) else number or None


def _ports(low: int | None, high: int | None) -> tuple[int, int] | None:
    if 0 in (low, high):
        raise SecurityGroupInvalidPortValue("Invalid value for port 0. Ports start at 1.")
    if low is None or high is None or low > high:
        mend = "Give both" if None in (low, high) else "Swap them"
        raise SecurityGroupInvalidPortRange(
            f"For TCP/UDP protocols, port_range_min must be <= port_range_max. {mend}."
        )
    return None if (low, high) == _EVERY_PORT else (low, high)


def _check_icmp(icmp_type: int | None, code: int | None) -> None:
    for name, value in (("type (port_range_min)", icmp_type), ("code (port_range_max)", code)):
        if (value or 0) > 255:
            raise SecurityGroupInvalidIcmpValue(
                f"Invalid value for ICMP {name} {value}. It must be 0 to 255."
            )
    if icmp_type is None:
        raise SecurityGroupMissingIcmpType(
            f"ICMP code (port-range-max) {code} is provided but ICMP type (port-range-min) is "
            "missing. Give both."
        )


def _prefix(rule: SecurityGroupRule, version: int) -> str | None:
    if not rule.remote_ip_prefix:
        return None
    if rule.remote_group_id:
        raise SecurityGroupMultipleRemoteEntites(
            "Only one of remote_ip_prefix or remote_group_id may be provided. Make two rules."
        )
    prefix = ip_network(rule.remote_ip_prefix, strict=False)
    if prefix.version != version:
        raise SecurityGroupRuleParameterConflict(
            f"Conflicting value ethertype {rule.ethertype} for CIDR {rule.remote_ip_prefix}. "
            f"Set ethertype to IPv{prefix.version}."
        )
    return str(prefix) if prefix.prefixlen else None
