"""Quantum, a pluggable virtual-network service. docs/python.md names the public modules."""
