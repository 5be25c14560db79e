"""Linux bridges."""

from quantum_agents.switches.linuxbridge.switch import LinuxBridge

__all__ = ["LinuxBridge"]
