"""Makes a bridge over an interface that the host itself is using."""

from quantum_agents.service import Service


class Takeover(Service):
    pass
