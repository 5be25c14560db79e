"""Answers guests at the metadata address."""

from quantum_agents.metadata.service import Metadata

__all__ = ["Metadata"]
