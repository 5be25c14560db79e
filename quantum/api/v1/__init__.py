"""The Quantum API v1.0 and v1.1: another view of the networks and ports that v2.0 serves."""
