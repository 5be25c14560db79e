"""Answers guests at the metadata address."""

from collections.abc import Sequence

from quantum_agents.service import Service, Surroundings


class Metadata(Service):
    def __init__(self, around: Surroundings, hosts: Sequence[Service]) -> None:
        super().__init__(around)
