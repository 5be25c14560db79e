"""Open vSwitch: one bridge, whose flows keep the networks apart."""

from quantum_agents.switches.ovs.switch import OpenVSwitch

__all__ = ["OpenVSwitch"]
