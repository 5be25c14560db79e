"""Puts a server together from its config, and runs it."""
