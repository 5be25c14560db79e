"""DHCP and DNS, by dnsmasq."""

from quantum.model import Settings
from quantum_agents.service import Service, Surroundings


class DhcpSettings(Settings, frozen=True):
    lease_seconds: int = 86400


class Dhcp(Service):
    def __init__(self, around: Surroundings, settings: DhcpSettings) -> None:
        super().__init__(around)
