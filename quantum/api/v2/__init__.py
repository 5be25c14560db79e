"""Neutron's v2.0 API, and the extensions to it."""
