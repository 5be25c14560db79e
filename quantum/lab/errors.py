"""The lab's one error."""

from quantum.errors import QuantumError


class LabError(QuantumError):
    """The lab could not do what was asked."""
