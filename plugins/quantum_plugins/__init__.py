"""The plugins that ship with Quantum."""
