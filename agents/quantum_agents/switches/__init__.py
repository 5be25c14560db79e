"""The switches that ship with Quantum, and what they share."""
