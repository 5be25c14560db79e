"""Routers, NAT and floating IPs."""

from quantum_agents.gateway.service import Gateways

__all__ = ["Gateways"]
