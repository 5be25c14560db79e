"""Routers, NAT and floating IPs."""

from quantum_agents.service import Service


class Gateways(Service):
    pass
