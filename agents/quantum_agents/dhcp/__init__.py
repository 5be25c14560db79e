"""DHCP and DNS, by dnsmasq."""

from quantum_agents.dhcp.service import Dhcp
from quantum_agents.dhcp.settings import DhcpSettings

__all__ = ["Dhcp", "DhcpSettings"]
