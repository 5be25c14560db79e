"""The VIF drivers that ship with Quantum."""
