"""Each error once. An API error's class name is its Neutron type, and `status` its HTTP status.

Only the classes in `__all__` are public. Others tell the rest apart by `ApiError.type`.
"""

from typing import ClassVar

__all__ = [
    "ApiError",
    "BadRequest",
    "BindingFailed",
    "ConfigError",
    "Conflict",
    "Forbidden",
    "GatewayTimeout",
    "HTTPUnauthorized",
    "HostNotFound",
    "InvalidInput",
    "LoadError",
    "NoNetworkAvailable",
    "NotFound",
    "PlugError",
    "PlugUncertain",
    "QuantumError",
    "ServiceUnavailable",
    "Unreachable",
]

_BY_TYPE: dict[str, type["ApiError"]] = {}


class QuantumError(Exception):
    """The base of all that Quantum raises on purpose. Its text names the cause and the mend."""


class ConfigError(QuantumError):
    """A config file, an option or the state folder cannot be used as it is."""


class LoadError(ConfigError):
    """A plugin, listener, driver or switch is not installed, or breaks its contract."""


class PlugError(QuantumError):
    """A VIF driver could not plug or unplug a NIC."""


class PlugUncertain(PlugError):
    """A plug failed and could not be undone, so the guest may have the NIC."""


class BindingFailed(QuantumError):
    """Raised by a plugin that cannot bind a port on a host. The port shows the text."""


class Unreachable(QuantumError):
    """No complete answer came from the server. A change may or may not have been made."""


class ApiError(QuantumError):
    """An error that the API answers with, and that the client raises again on its side."""

    status: ClassVar[int] = 500
    type: ClassVar[str] = "ApiError"
    """Its name on the wire. A subclass's is its own name."""
    _internal: ClassVar = ("from_reply",)

    def __init_subclass__(cls) -> None:
        cls.type = cls.__name__
        _BY_TYPE.setdefault(cls.type, cls)

    @staticmethod
    def from_reply(status: int, kind: str, message: str) -> "ApiError":
        """The named error or, if it is not known here, one of its family with that `type`."""
        known = _BY_TYPE.get(kind)
        if known and known.status == status:
            return known(message)
        family = next((c for c in ApiError.__subclasses__() if c.status == status), ApiError)
        error = family(message)
        vars(error).update(status=status, type=kind or family.type)
        return error


class HTTPInternalServerError(ApiError):
    status = 500


class BadRequest(ApiError):
    status = 400


class HTTPUnauthorized(ApiError):
    status = 401


class Forbidden(ApiError):
    status = 403


class NotFound(ApiError):
    status = 404


class HTTPMethodNotAllowed(ApiError):
    status = 405


class Conflict(ApiError):
    status = 409


class RevisionNumberConstraintFailed(ApiError):
    status = 412


class HTTPRequestEntityTooLarge(ApiError):
    status = 413


class ServiceUnavailable(ApiError):
    status = 503


class GatewayTimeout(ApiError):
    status = 504


class OutcomeUnknown(ServiceUnavailable): ...


class ServerOutdated(ServiceUnavailable): ...


SERVER_TROUBLE = (ServiceUnavailable, OutcomeUnknown, ServerOutdated)
"""The exact types that are one server's trouble, and no verdict on the request."""


class AlreadyDone(Conflict): ...


class IdempotencyKeyReused(BadRequest): ...


class HTTPBadRequest(BadRequest): ...


class InvalidInput(BadRequest):
    @classmethod
    def because(cls, reason: str) -> "InvalidInput":
        return cls(f"Invalid input for operation: {reason}.")


class DNSNameServersExhausted(BadRequest): ...


class HostRoutesExhausted(BadRequest): ...


class InvalidAllocationPool(BadRequest): ...


class OutOfBoundsAllocationPool(BadRequest): ...


class InvalidIpForNetwork(BadRequest): ...


class InvalidIpForSubnet(BadRequest): ...


class FixedIpsSubnetsNotOnSameSegment(BadRequest): ...


class SubnetsNotAllAssociatedWithSegments(BadRequest): ...


class NetworkIdsDontMatch(BadRequest): ...


class SubnetSegmentAssociationChangeNotAllowed(BadRequest): ...


class NoUpdateSubnetWhenMultipleSegmentsOnNetwork(BadRequest): ...


class EmptySubnetPoolPrefixList(BadRequest): ...


class PrefixVersionMismatch(BadRequest): ...


class IllegalSubnetPoolPrefixBounds(BadRequest): ...


class IllegalSubnetPoolPrefixUpdate(BadRequest): ...


class IllegalSubnetPoolUpdate(BadRequest): ...


class SubnetPoolDeleteError(BadRequest): ...


class MinPrefixSubnetAllocationError(BadRequest): ...


class MaxPrefixSubnetAllocationError(BadRequest): ...


class NetworkSubnetPoolAffinityError(BadRequest): ...


class InvalidRoutes(BadRequest): ...


class RoutesExhausted(BadRequest): ...


class AllowedAddressPairsMissingIP(BadRequest): ...


class DuplicateAddressPairInRequest(BadRequest): ...


class PortSecurityAndIPRequiredForSecurityGroups(BadRequest): ...


class SecurityGroupEthertypeConflictWithProtocol(BadRequest): ...


class SecurityGroupInvalidIcmpValue(BadRequest): ...


class SecurityGroupInvalidPortRange(BadRequest): ...


class SecurityGroupInvalidPortValue(BadRequest): ...


class SecurityGroupInvalidProtocolForPort(BadRequest): ...


class SecurityGroupMissingIcmpType(BadRequest): ...


class SecurityGroupMultipleRemoteEntites(BadRequest): ...


class SecurityGroupProtocolRequiredWithPorts(BadRequest): ...


class SecurityGroupRuleInvalidEtherType(BadRequest): ...


class SecurityGroupRuleInvalidProtocol(BadRequest): ...


class SecurityGroupRuleParameterConflict(BadRequest): ...


class PolicyNotAuthorized(Forbidden): ...


class HTTPNotFound(NotFound): ...


class AgentNotFound(NotFound): ...


class HostNotFound(NotFound): ...


class ListenerNotFound(NotFound): ...


class NetworkNotFound(NotFound): ...


class PortBindingNotFound(NotFound): ...


class PortNotFound(NotFound): ...


class SubnetNotFound(NotFound): ...


class TagNotFound(NotFound): ...


class TokenNotFound(NotFound): ...


class VifNotFound(NotFound): ...


class SegmentNotFound(NotFound): ...


class SubnetPoolNotFound(NotFound): ...


class WebhookNotFound(NotFound): ...


class RouterNotFound(NotFound): ...


class FloatingIPNotFound(NotFound): ...


class RouterInterfaceNotFound(NotFound): ...


class RouterInterfaceNotFoundForSubnet(NotFound): ...


class ExternalGatewayForFloatingIPNotFound(NotFound): ...


class InstanceNotFound(NotFound): ...


class SecurityGroupNotFound(NotFound): ...


class SecurityGroupRuleNotFound(NotFound): ...


class AutoAllocationFailure(Conflict): ...


class FlatNetworkInUse(Conflict): ...


class GatewayConflictWithAllocationPools(Conflict): ...


class HostUnavailable(Conflict): ...


class InvalidSharedSetting(Conflict): ...


class IpAddressAlreadyAllocated(Conflict): ...


class IpAddressGenerationFailure(Conflict): ...


class MacAddressInUse(Conflict): ...


class AlreadyAttached(Conflict): ...


class NetworkInUse(Conflict): ...


class NetworkMTUSubnetConflict(Conflict): ...


class NetworkNotHostedByDhcpAgent(Conflict): ...


class OverlappingAllocationPools(Conflict): ...


class PortBindingAlreadyActive(Conflict): ...


class PortBindingAlreadyExists(Conflict): ...


class PortBindingError(Conflict): ...


class PortBound(Conflict): ...


class PortInUse(Conflict): ...


class SubnetInUse(Conflict): ...


class TunnelIdInUse(Conflict): ...


class TooManyQuestions(Conflict): ...


class VifExists(Conflict): ...


class VifPlugFailed(Conflict): ...


class VifUnplugFailed(Conflict): ...


class VlanIdInUse(Conflict): ...


class SegmentInUse(Conflict): ...


class HostNotConnectedToAnySegment(Conflict): ...


class HostNotCompatibleWithFixedIps(Conflict): ...


class SubnetAllocationError(Conflict): ...


class SubnetPoolQuotaExceeded(Conflict): ...


class DefaultExternalNetworkExists(Conflict): ...


class GatewayIpInUse(Conflict): ...


class ExternalNetworkInUse(Conflict): ...


class RouterInUse(Conflict): ...


class ServicePortInUse(Conflict): ...


class RouterInterfaceInUseByFloatingIP(Conflict): ...


class RouterInterfaceInUseByRoute(Conflict): ...


class RouterExternalGatewayInUseByFloatingIp(Conflict): ...


class FloatingIPPortAlreadyAssociated(Conflict): ...


class RouterNotHostedByL3Agent(Conflict): ...


class AddressPairAndPortSecurityRequired(Conflict): ...


class DuplicateSecurityGroupRuleInPost(Conflict): ...


class PortSecurityPortHasSecurityGroup(Conflict): ...


class SecurityGroupCannotRemoveDefault(Conflict): ...


class SecurityGroupCannotUpdateDefault(Conflict): ...


class SecurityGroupDefaultAlreadyExists(Conflict): ...


class SecurityGroupInUse(Conflict): ...


class SecurityGroupRuleExists(Conflict): ...


class OverQuota(Conflict): ...


class NoNetworkAvailable(ServiceUnavailable): ...


class PortTimedOut(GatewayTimeout): ...


class VifTimedOut(GatewayTimeout): ...
