"""Answers the server's questions, from what this host has now and from small probes."""

from quantum_agents.inquiry.inquirer import Inquirer

__all__ = ["Inquirer"]
